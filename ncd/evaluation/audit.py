"""Context ablations. A solver that uses the rules, and no shortcut in the candidates, falls to chance under them."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ncd.evaluation.metrics import score_predictions
from ncd.evaluation.predictions import count_unanswered
from ncd.evaluation.scoring import Scorer
from ncd.runs.schema import AuditRow
from pipeline import Batch, Pack, UserError
from pipeline.pack.reader import Indices
from pipeline.problem import CONTEXT

_WHITE = 255


class _Ablation(NamedTuple):
    panel_count: int  # the number of leading panels to replace
    uses_donor: bool  # whether another problem's panels replace them, and not white


_ABLATIONS = {
    "context blanked": _Ablation(CONTEXT, uses_donor=False),
    "context from another problem": _Ablation(CONTEXT, uses_donor=True),
    "first two rows blanked": _Ablation(6, uses_donor=False),
    "first two rows from another problem": _Ablation(6, uses_donor=True),
}


def _iter_ablated_batches(scorer: Scorer, pack: Pack, indices: Indices, ablation: _Ablation) -> Iterator[Batch]:
    """The donor is the next problem in key order. It usually has the same configuration, so it is hard to detect."""
    count = ablation.panel_count
    with scorer.create_loader(pack, indices) as loader, scorer.create_loader(pack, np.roll(indices, -1)) as donors:
        for batch in loader:
            replacement = donors.take().panels if ablation.uses_donor else torch.full_like(batch.panels, _WHITE)
            yield Batch(torch.cat([replacement[:, :count], batch.panels[:, count:]], dim=1), batch.indices)


def run_audits(scorer: Scorer, pack: Pack, indices: Indices, unablated: NDArray[np.int64]) -> dict[str, AuditRow]:
    """Run `scorer` on each ablation of `pack`'s problems at `indices`, and compare with the `unablated` predictions."""
    if len(indices) < 2:
        raise UserError(
            f"An audit takes each problem's context from another problem, but only {len(indices)} is selected. "
            "Select two or more."
        )
    rows = {}
    for name, ablation in _ABLATIONS.items():
        scorer.distributed.log_on_main(f"Audit: {name}")
        candidates = scorer.predict(_iter_ablated_batches(scorer, pack, indices, ablation), pack, indices).candidates
        rows[name] = AuditRow(
            **asdict(score_predictions(candidates, pack.targets[indices])),
            unanswered=count_unanswered(candidates),
            answers_unchanged=float((candidates == unablated).mean()),
        )
    return rows
