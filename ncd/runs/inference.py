"""Load a run's trained solver and score panels with it, without importing DALI or changing the random state."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ncd.recipes.probe import matches_probe
from ncd.recipes.resolve import RECIPE_ROLE, ResolvedRecipe, find_recipe
from ncd.recipes.solver import Solver, compute_raw_scores
from ncd.runs.checkpoint_io import load_weights, read_weights
from ncd.runs.identity import get_builtin_recipe, load_stored_code
from ncd.runs.run import Run
from ncd.runs.schema import CheckpointKind, RunConfig
from ncd.runtime.precision import select_scoring_precision
from ncd.runtime.random_state import fork_random_state
from ncd.user_code.loading import load_user_code, run_in_user_scope
from pipeline.console import log_message
from pipeline.errors import UserError
from pipeline.families import FAMILIES
from pipeline.problem import CANDIDATES, PANELS, Pixels
from pipeline.transforms import resize_panels

NOISE_SAMPLE_SIZE = 8  # problems
_MAX_NOISE_AMPLITUDE = 2  # gray levels between adjacent pixels
_MAX_NOISY_FRACTION = 0.05  # real problems have up to 0.03, and their JPEGs at quality 95 have 0.03 to 0.18
_MIN_NOISE_CHECK_SIZE = 64  # smaller panels are mostly edges
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**23}  # counting one panel per problem; small CPU batches stay in the cache
_MAX_BATCH_SIZE = 256
LOADED_NETWORKS: WeakSet[nn.Module] = WeakSet()  # these need preprocessed panels, so `ncd.evaluate` rejects them

_warn_once = cache(log_message)


def warn_if_noisy(solver: Solver, pixels: Pixels) -> None:
    """Warn if `solver` needs exact pixels and `pixels` [B, 16, S, S] have noise, such as JPEG artifacts."""
    if solver.exact_pixels and len(pixels) and pixels.shape[-1] >= _MIN_NOISE_CHECK_SIZE:
        differences = np.abs(np.diff(pixels[:NOISE_SAMPLE_SIZE].astype(np.int16)))
        if np.mean((differences > 0) & (differences <= _MAX_NOISE_AMPLITUDE)) > _MAX_NOISY_FRACTION:
            _warn_once(
                "These panels are noisy, as after JPEG compression. This solver needs uniform gray levels, so its "
                "accuracy will be much lower. Use the lossless originals, or a robust encoder: see docs/predictive.md."
            )


def warn_if_other_family(run: Run, config: RunConfig, family: str | None) -> None:
    """Warn if `run` is built in and its `config` has another `family`. A user's run may be a transfer experiment."""
    if run.is_builtin and family not in (None, config.settings.family):
        _warn_once(f"{run.path} was trained on {FAMILIES[config.settings.family].title} only. Use builtin:{family}.")


def get_scoring_batch_size(image_size: int, device: torch.device, *, small_cpu_batches: bool = False) -> int:
    """Return the batch size per process for `image_size` on `device`. `small_cpu_batches` divides it by 4 on a CPU."""
    pixel_count = _BATCH_PIXELS[device.type] // (4 if small_cpu_batches and device.type == "cpu" else 1)
    return min(max(pixel_count // image_size**2, 1), _MAX_BATCH_SIZE)


def to_numpy(scores: Tensor) -> NDArray[Any]:
    """Convert `scores` without loss. Floats narrower than float32 are widened, because NumPy lacks most of them."""
    return (scores.float() if scores.is_floating_point() and scores.itemsize < 4 else scores).numpy(force=True)


def score_with_tie_break(solver: Solver, panels: Tensor, precision: str) -> Tensor:
    """Score `panels` in `precision`, and again in fp32 where the highest score is tied, as 16-bit rounding causes."""
    scores = compute_raw_scores(solver, panels, precision)
    if precision != "fp32" and scores.is_floating_point() and scores.shape == (len(panels), CANDIDATES):
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32), copy=True)
        if tied_rows := ((scores == scores.amax(1, keepdim=True)).sum(1) > 1).nonzero()[:, 0].tolist():
            scores[tied_rows] = compute_raw_scores(solver, panels[tied_rows], "fp32").to(scores)
    return scores


def _validate_panels(panels: Any) -> Pixels:
    dtype = panels.dtype if isinstance(panels, Tensor | np.ndarray) else type(panels).__name__
    if dtype not in (torch.uint8, np.uint8):
        raise UserError(
            f"`panels` has type {dtype}, whose scale is unknown. Pass a uint8 NumPy array or tensor, "
            "with 0 for black and 255 for white."
        )
    shape = list(panels.shape)
    if len(shape) != 4 or shape[1] != PANELS or shape[2] != shape[3] or not shape[2]:
        raise UserError(f"`panels` has shape {shape}; expected [B, {PANELS}, S, S]. Pass one problem as panels[None].")
    return np.ascontiguousarray(panels.cpu().numpy() if isinstance(panels, Tensor) else panels)


@dataclass(frozen=True)
class TrainedSolver:
    """The `solver` of `run`, with the weights of `checkpoint`, on `device`. `load_solver` creates it."""

    run: Run
    config: RunConfig
    checkpoint: CheckpointKind
    step: int
    weights_hash: str
    resolved: ResolvedRecipe
    solver: Solver
    device: torch.device
    precision: str

    def __repr__(self) -> str:
        return f"TrainedSolver({str(self.run.path)!r}, {self.config.settings.recipe}, step {self.step})"

    @property
    def model(self) -> nn.Module:
        """The network, in eval mode."""
        return self.solver.network()

    def warn_about_pixels(self, pixels: Pixels) -> None:
        """Warn if the stored `pixels` [B, 16, S, S] have a size or noise that lowers this solver's accuracy."""
        if self.solver.exact_pixels and self.config.panel_size not in (None, size := pixels.shape[-1]):
            _warn_once(
                f"{self.run.path} was trained on panels of {self.config.panel_size} px, and these have {size}. It "
                "measures edges, so resizing lowers its accuracy sharply. Use the originals, or train on these panels."
            )
        warn_if_noisy(self.solver, pixels)

    def score_resized(self, panels: Tensor) -> Tensor:
        """Score uint8 `panels` that are already on the device and at the training image size."""
        with run_in_user_scope(self.resolved.code.values()):
            return score_with_tie_break(self.solver, panels, self.precision)

    def scores(self, panels: Tensor | Pixels) -> Tensor:
        """Map uint8 `panels` [B, 16, S, S] of any size to float32 CPU scores [B, 8]. The argmax is the answer."""
        return torch.from_numpy(self.compute_score_array(panels)).float()

    def compute_score_array(self, panels: Tensor | Pixels) -> NDArray[Any]:
        """Like `scores`, but return a NumPy array whose dtype holds the network's output exactly."""
        pixels, settings, recipe = _validate_panels(panels), self.resolved.settings, self.resolved.recipe
        batch_size = get_scoring_batch_size(
            settings.image_size, self.device, small_cpu_batches=recipe.small_cpu_batches
        )
        self.warn_about_pixels(pixels)
        scores: NDArray[Any] = np.zeros((len(pixels), CANDIDATES), np.uint8)
        for start in range(0, len(pixels), batch_size):
            resized = resize_panels(pixels[start : start + batch_size], settings.image_size, smooth=settings.smooth)
            with fork_random_state(start, self.device):
                batch_scores = to_numpy(self.score_resized(torch.from_numpy(resized).to(self.device)))
            scores = scores.astype(np.promote_types(scores.dtype, batch_scores.dtype), copy=False)
            scores[start : start + batch_size] = batch_scores
        return scores


def _restore_recipe(run: Run, config: RunConfig, trust_code: bool, overrides: Mapping[str, Any]) -> ResolvedRecipe:
    if unknown := overrides.keys() - config.code.keys():
        raise UserError(f"{run.path} was trained without a user-defined `{unknown.pop()}`. Remove that argument.")
    code = {
        role: load_user_code(overrides[role], role, getattr(overrides[role], "solver", None))
        if role in overrides
        else load_stored_code(run, role, trust_code=trust_code)
        for role in config.code
    }
    recipe = find_recipe(code[RECIPE_ROLE])[0] if RECIPE_ROLE in code else get_builtin_recipe(run)
    return ResolvedRecipe(recipe, recipe.fill_defaults(config.settings), code)


def load_solver(
    run: Run,
    device: torch.device,
    *,
    trust_code: bool = False,
    checkpoint: str | None = None,
    code: Mapping[str, Any] | None = None,
) -> TrainedSolver:
    """Load the "best" or "last" `checkpoint` of `run` onto `device`.

    `code` maps roles to objects that replace the run's snapshot. Importing the snapshot requires `trust_code`.
    """
    config, kind = run.read_config(), run.select_checkpoint(checkpoint)
    tensors, header = read_weights(run, kind)
    resolved = _restore_recipe(run, config, trust_code, code or {})
    solver = resolved.build_solver(device).eval()
    load_weights(solver.network(), tensors, run.path, "Use the code that the run was trained with.")
    with run_in_user_scope(resolved.code.values()):
        if not matches_probe(solver, device, header.notes.get("probe")):
            role, record = next(iter(config.code.items()))
            raise UserError(
                f"{record.label} does not reproduce the probe scores stored in {run.path}. It may read arguments, "
                f"variables or files that have changed. {record.format_load_hint(role)}"
            )
    solver.fused_kernels = config.launches[-1].fused_kernels  # as in training, if the device supports them
    LOADED_NETWORKS.add(solver.network())
    precision = select_scoring_precision(config.settings.precision, device)
    return TrainedSolver(run, config, kind, header.notes["step"], header.checksum, resolved, solver, device, precision)
