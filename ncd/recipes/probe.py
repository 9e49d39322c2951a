"""A solver's scores on fixed panels, which detect whether a user's code changed after its weights were saved."""

import numpy as np
import torch
from torch import Tensor

from ncd.recipes.solver import Solver, score_panels
from ncd.runtime.random_state import fork_random_state
from pipeline.problem import PANELS

ProbeScores = list[list[float]]

_PROBLEM_COUNT, _GRID_SIDE = 2, 5
_TOLERANCE = 0.02  # relative to the largest score, and far above the rounding differences between devices


def create_probe_panels(size: int, device: torch.device) -> Tensor:
    """Return white panels [2, 16, size, size] with gray blocks, on `device`. Stored runs depend on these pixels."""
    blocks = np.random.PCG64(0).random_raw((_PROBLEM_COUNT, PANELS, _GRID_SIDE, _GRID_SIDE)) % 768
    index = np.arange(size) * _GRID_SIDE // size
    pixels = blocks.clip(max=255).astype(np.uint8)[:, :, index][..., index]
    return torch.from_numpy(np.ascontiguousarray(pixels)).to(device)


def _score_probe(solver: Solver, device: torch.device, seed: int) -> Tensor:
    with fork_random_state(seed, device):
        return score_panels(solver, create_probe_panels(solver.settings.image_size, device), "fp32").cpu()


def compute_probe_scores(solver: Solver, device: torch.device) -> ProbeScores | None:
    """Return the probe scores of `solver` on `device`, or None if they are nondeterministic or not finite."""
    first, second = _score_probe(solver, device, 0), _score_probe(solver, device, 1)
    return first.tolist() if first.isfinite().all() and torch.allclose(first, second, 1e-4, 1e-6) else None


def matches_probe(solver: Solver, device: torch.device, probe: ProbeScores | None) -> bool:
    """Return whether `solver` reproduces the stored scores `probe` on `device`. None matches any solver."""
    if probe is None:
        return True
    actual, expected = _score_probe(solver, device, 0), torch.tensor(probe)
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max() + 1e-5)
