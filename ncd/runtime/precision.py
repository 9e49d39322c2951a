"""Select the precision for training and scoring, and enter autocast for it."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from ncd.runtime.environment import read_cpu_field
from ncd.runtime.launcher import get_launcher_precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@cache
def has_bf16(device: torch.device) -> bool:
    """Return whether `device` multiplies in bf16 natively. Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(read_cpu_field("flags").split())


def get_fastest_precision(device: torch.device) -> str:
    if has_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def select_training_precision(requested: str, device: torch.device, stored: str | None = None) -> str:
    """Return `requested`, or for "auto" the launcher's, else a resumed run's `stored` one, else `device`'s fastest."""
    if requested != "auto":
        return requested
    return get_launcher_precision() or stored or get_fastest_precision(device)


def select_scoring_precision(training_precision: str, device: torch.device) -> str:
    """Return the launcher's precision, else fp32 if that is `training_precision`, else `device`'s fastest."""
    return get_launcher_precision() or ("fp32" if training_precision == "fp32" else get_fastest_precision(device))


def get_current_precision(device: torch.device) -> str:
    """Return the precision of the enclosing `autocast`."""
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
    return next(name for name, candidate in DTYPES.items() if candidate == dtype)


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])
