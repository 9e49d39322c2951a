"""The global random state of torch, NumPy and Python, which user code may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_everything(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def fork_random_state(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the host and `device` with `seed`, and restore their state on exit."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_everything(seed, device)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
