"""The machine, its libraries and its compilers. Reports import this module, so it imports torch lazily."""

import os
import platform
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.workers import get_core_count

if TYPE_CHECKING:
    import torch

_PACKAGES = ("ncd-rpm", "torch", "torchvision", "accelerate", "nvidia-dali-cuda120", "nvidia-dali-cuda130", "numpy")


@dataclass(frozen=True)
class Hardware:
    cpu: str
    cores: int
    torch_threads: int
    gpu: str | None

    def __str__(self) -> str:
        return self.gpu or f"the CPU ({self.cpu}, {self.cores} cores)"


def read_cpu_field(name: str) -> str:
    """Return the first core's field `name` from /proc/cpuinfo."""
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        field, _, value = line.partition(":")
        if field.strip() == name:
            return value.strip()
    return ""


def get_hardware(device: "torch.device") -> Hardware:
    import torch

    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return Hardware(read_cpu_field("model name") or platform.machine(), get_core_count(), torch.get_num_threads(), gpu)


def get_package_versions(*extra_names: str) -> dict[str, str]:
    packages = (package for name in (*_PACKAGES, *extra_names) for package in metadata.distributions(name=name))
    return {"python": platform.python_version(), **{package.name: package.version for package in packages}}


def find_compile_obstacle(device: "torch.device") -> str:
    """Return why `torch.compile` cannot build its C or C++ extensions for `device`, or an empty string if it can."""
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        if not has_triton():
            return "Triton is not installed, or does not support this GPU"
        compiler, language = os.environ.get("CC") or shutil.which("gcc") or "clang", "c"
    else:
        compiler, language = os.environ.get("CXX", "g++"), "c++"
    if not shutil.which(compiler):
        return f"there is no {language.upper()} compiler (Debian's build-essential has one)"
    command = [compiler, "-fsyntax-only", "-I", sysconfig.get_path("include"), "-x", language, "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        return f"{compiler} cannot read Python.h (Debian's python3-dev has it)"
    return ""


@contextmanager
def enable_cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN time its algorithms for each shape, and use the fastest."""
    import torch

    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
