"""Choose each kernel's tile sizes by timing them once for a GPU model and a shape.

`triton.autotune` cannot be used here, since the descriptors and the partial sums are allocated for each candidate.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import xxhash
from triton.runtime.cache import get_cache_manager
from triton.testing import do_bench

_CHOICE_FILE = "tile_config.txt"
_selected: dict[Hashable, "TileConfig"] = {}


class TileConfig(NamedTuple):
    images: int
    channels: int
    warps: int
    stages: int
    programs: int = 0  # the approximate size of the grid, for a kernel that splits a sum among its programs

    @property
    def launch_options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


def _find_fastest_config(launch: Callable[[TileConfig], Any], candidates: Sequence[TileConfig], key: str) -> TileConfig:
    """Read the choice from Triton's cache directory, or measure it and store it there."""
    cache = get_cache_manager(xxhash.xxh3_128_hexdigest(key.encode()))
    if path := cache.get_file(_CHOICE_FILE):
        return candidates[int(Path(path).read_text())]
    milliseconds = [do_bench(partial(launch, config), 2, 10, return_mode="median") for config in candidates]
    index = milliseconds.index(min(milliseconds))
    cache.put(str(index), _CHOICE_FILE, binary=False)
    return candidates[index]


def launch_tuned[Result](
    kernel: Any,
    launch: Callable[[TileConfig], Result],
    candidates: Sequence[TileConfig],
    activations: torch.Tensor,
    *variant: Hashable,
) -> Result:
    """Call `launch` with the fastest of `candidates`. In Triton's interpreter, that is taken to be the first.

    Args:
        kernel: The Triton function that `launch` runs. A change to its source invalidates the stored choice.
        launch: Runs the kernel with a configuration. It is called repeatedly, so it must not modify its inputs.
        candidates: The configurations to time.
        activations: The input [H, W, N, C]. Values of N up to the same power of two share a choice.
        variant: Whatever else affects the speed, such as the stride.
    """
    if not activations.is_cuda or len(candidates) == 1:
        return launch(candidates[0])
    side, _, image_count, channels = activations.shape
    problem = (side, triton.next_power_of_2(image_count), channels, *variant)
    if (key := (kernel.__name__, activations.device, problem)) not in _selected:
        gpu_name = torch.cuda.get_device_name(activations.device)
        stored_key = repr((gpu_name, triton.__version__, kernel.cache_key, problem, candidates))
        _selected[key] = _find_fastest_config(launch, candidates, stored_key)
    return launch(_selected[key])
