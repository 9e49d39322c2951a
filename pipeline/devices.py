"""Device selection. A GPU that PyTorch cannot use is an error, so that no run silently falls back to the CPU."""

import os
import shutil
import subprocess
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from pipeline.errors import UserError

_NVIDIA_PCI_VENDOR, _DISPLAY_PCI_CLASS = "0x10de", "0x03"
_OLDER_BUILD_HINT = "the CUDA 12.6 build (cu126) of torch and torchvision, following PyTorch's installation page"
_CPU_HINT = 'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'


@cache
def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """Detect a GPU under the file system `root`. The PCI bus lists one without a driver; WSL needs `nvidia-smi`."""
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    for vendor_path in root.glob("sys/bus/pci/devices/*/vendor"):
        pci_class = vendor_path.with_name("class").read_text()
        if vendor_path.read_text().startswith(_NVIDIA_PCI_VENDOR) and pci_class.startswith(_DISPLAY_PCI_CLASS):
            return True
    executable = shutil.which("nvidia-smi")
    return executable is not None and b"GPU 0" in subprocess.run([executable, "-L"], capture_output=True).stdout


def _is_compatible(architecture: str, capability: tuple[int, int]) -> bool:
    # Machine code (sm_80) runs on later GPUs of the same major version, and PTX (compute_80) on all later GPUs.
    code_type, _, version = architecture.partition("_")
    min_capability = divmod(int(version.rstrip("af")), 10)
    return min_capability <= capability and (code_type == "compute" or min_capability[0] == capability[0])


def _check_gpu_architecture(device: torch.device) -> None:
    capability, architectures = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    if not any(_is_compatible(architecture, capability) for architecture in architectures):
        build = _OLDER_BUILD_HINT if capability < (9, 0) else "a newer PyTorch release"
        raise UserError(
            f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} "
            f"(sm_{capability[0]}{capability[1]}), only for {', '.join(architectures)}. Install {build}. {_CPU_HINT}"
        )


def get_local_gpu() -> torch.device:
    """Return the GPU for LOCAL_RANK. An explicit index keeps every rank from creating a CUDA context on GPU 0."""
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def get_default_device() -> torch.device:
    """Return the CUDA device, or the CPU if the machine has no GPU or an environment variable requests the CPU."""
    gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if gpus_hidden or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as cuda_warnings:  # an outdated driver only causes a warning
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if is_available:
        _check_gpu_architecture(get_local_gpu())
        return torch.device("cuda")
    if cuda_warnings or has_nvidia_gpu():
        cause = f" ({cuda_warnings[0].message})" if cuda_warnings else ""
        raise UserError(
            f"This machine has an NVIDIA GPU that PyTorch {torch.__version__} cannot use{cause}. Check that "
            "`nvidia-smi` works, and that the GPU is allocated to this job or container. PyTorch's CUDA 13 build "
            f"requires driver 580 or later; for drivers 525 to 579, install {_OLDER_BUILD_HINT}. {_CPU_HINT}"
        )
    return torch.device("cpu")


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor on `device`. A copy to a GPU uses pinned memory, so it does not block the host."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
