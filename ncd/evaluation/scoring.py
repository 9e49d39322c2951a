"""Score each problem of a pack exactly once, on any number of ranks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from ncd.evaluation.predictions import Predictions, Scores, select_pack_candidates
from ncd.recipes.resolve import ResolvedRecipe
from ncd.runs.inference import get_scoring_batch_size, to_numpy
from ncd.runtime.distributed import DistributedContext
from ncd.runtime.random_state import fork_random_state
from pipeline import Batch, LabelledBatch, Loader, Pack, UserError
from pipeline.console import create_progress_bar
from pipeline.pack.format import get_column_path
from pipeline.pack.reader import Indices
from pipeline.problem import CANDIDATES


def check_pack_across_ranks(pack: Pack, distributed: DistributedContext) -> None:
    """Raise `UserError` unless all ranks of `distributed` have the same `pack`. Each machine may open its own copy."""
    annotations = [pack.manifest.files[get_column_path(name)] for name in ("labels", "rules")]
    distributed.check_equal_across_ranks(
        f"The pack {pack.location}", (pack.manifest.fingerprint, annotations), "Copy the same pack to every machine."
    )


def _write_rows(predictions: Predictions, rows: Indices, part: Predictions) -> Predictions:
    """Copy `part` into `rows` of `predictions`, and return those. The scores' dtype is promoted to hold `part`'s."""
    scores = predictions.scores.astype(np.promote_types(predictions.scores.dtype, part.scores.dtype), copy=False)
    predictions.candidates[rows], scores[rows] = part
    return Predictions(predictions.candidates, scores)


@dataclass(frozen=True)
class Scorer:
    """A function from uint8 panels `[B, 16, S, S]` to scores `[B, 8]`, with the loader settings that it needs."""

    score: Callable[[torch.Tensor], Any]
    device: torch.device
    distributed: DistributedContext
    image_size: int
    smooth: bool = False
    small_cpu_batches: bool = False
    decode: str | None = None

    @classmethod
    def from_recipe(
        cls,
        score: Callable[[torch.Tensor], Any],
        resolved: ResolvedRecipe,
        device: torch.device,
        distributed: DistributedContext,
        decode: str | None = None,
    ) -> Self:
        """Take the image size and the resize filter from `resolved`."""
        settings, recipe = resolved.settings, resolved.recipe
        return cls(score, device, distributed, settings.image_size, settings.smooth, recipe.small_cpu_batches, decode)

    def create_loader(self, pack: Pack, indices: Indices) -> Loader:
        """Return this rank's loader for the problems of `pack` at `indices`."""
        local_batch_size = get_scoring_batch_size(
            self.image_size, self.device, small_cpu_batches=self.small_cpu_batches
        )
        return Loader(
            pack,
            indices=indices,
            batch_size=local_batch_size * self.distributed.world_size,
            image_size=self.image_size,
            smooth=self.smooth,
            rank=self.distributed.rank,
            world_size=self.distributed.world_size,
            device=self.device,
            decode=self.decode,
        )

    def _score_batch(self, panels: torch.Tensor, seed: int) -> Scores:
        with fork_random_state(seed, self.device):
            scores = self.score(panels)
        shape = list(np.shape(scores)) if isinstance(scores, torch.Tensor | np.ndarray) else type(scores).__name__
        if shape != [len(panels), CANDIDATES]:
            raise UserError(
                f"The solver returned {shape} for {len(panels)} problems. Return an array or a tensor of shape "
                f"[{len(panels)}, {CANDIDATES}], with a score for each candidate."
            )
        array = to_numpy(scores) if isinstance(scores, torch.Tensor) else np.asarray(scores)
        if array.dtype.kind not in "biuf":
            raise UserError(f"The solver returned scores of dtype {array.dtype}. Return floats, integers or booleans.")
        return array

    def predict(
        self, batches: Iterable[Batch | LabelledBatch], pack: Pack, indices: Indices, *, label: str = "", total: int = 0
    ) -> Predictions:
        """Score all ranks' `batches`, which hold `pack`'s problems at the sorted `indices`, and return one row each.

        A `label` shows a progress bar up to `total`. No allocation outlives its batch: small arrays that are retained
        between large freed ones fragment the heap, which then grows with the number of batches.
        """
        distributed, is_local = self.distributed, np.zeros(len(indices), bool)
        predictions = Predictions(np.zeros(len(indices), np.int64), np.zeros((len(indices), CANDIDATES), np.uint8))
        show_bar = bool(label) and distributed.is_main
        with distributed.sync_errors(), create_progress_bar(label, total, show=show_bar) as bar, torch.no_grad():
            for batch in batches:
                if len(rows := np.searchsorted(indices, batch.indices.numpy())):
                    scores = self._score_batch(batch.panels, seed=int(rows[0]))
                    part = Predictions(select_pack_candidates(scores, pack, indices[rows]), scores)
                    predictions, is_local[rows] = _write_rows(predictions, rows, part), True
                pack.release_column_pages()
                bar.update()
        if distributed.world_size > 1:
            local_part = Predictions(*(column[is_local] for column in predictions))
            for rows, part in distributed.all_gather_object((np.flatnonzero(is_local), local_part)):
                predictions = _write_rows(predictions, rows, part)
        return predictions
