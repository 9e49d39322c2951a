"""Device selection with a GPU that PyTorch cannot use, simulated on a machine without a GPU."""

import warnings

import pytest
import torch

from pipeline import Loader, UserError, devices
from tests.commands import start_python, wait_for_exit


@pytest.fixture
def unmasked_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_unusable_gpu_fails_training_unless_cpu_is_requested(raven_pack, tmp_path):
    executable = tmp_path / "nvidia-smi"
    executable.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA A100 (UUID: GPU-1)'\n")
    executable.chmod(0o755)
    command = ["-m", "ncd", "train", "--data", raven_pack.path, "--out", tmp_path / "run", "--recipe", "predictive"]
    command += ["--steps", 0, "--batch-size", 2]
    # Device 99 does not exist, so PyTorch finds no GPU even on a machine that has one.
    output = wait_for_exit(
        start_python(*command, env={"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "99"}), expect_success=False
    )
    assert "driver 580" in output and "Traceback" not in output and not (tmp_path / "run").exists()
    wait_for_exit(start_python(*command, env={"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}))


def test_outdated_driver_warning_becomes_loader_error(raven_pack, monkeypatch, unmasked_gpus):
    def is_available():
        warnings.warn("The NVIDIA driver on your system is too old (found version 12040)", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    with pytest.raises(UserError, match=r"too old.*cu126"):
        Loader(raven_pack, batch_size=2)
    assert Loader(raven_pack, batch_size=2, device="cpu").take().panels.is_cpu


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"dev/nvidia3": ""}, True),
        ({"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x030200\n"}, True),
        ({"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x060400\n"}, False),
        ({"sys/bus/pci/devices/a/vendor": "0x1002\n", "sys/bus/pci/devices/a/class": "0x030000\n"}, False),
    ],
)
def test_gpu_is_detected_with_or_without_driver(tmp_path, monkeypatch, files, expected):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices.has_nvidia_gpu(tmp_path) == expected


@pytest.mark.parametrize(
    ("capability", "expected_message"),
    [((7, 0), "CUDA 12.6 build"), ((7, 5), ""), ((8, 9), ""), ((10, 3), ""), ((13, 0), "newer PyTorch")],
)
def test_unsupported_architecture_error_names_the_build_to_install(
    monkeypatch, unmasked_gpus, capability, expected_message
):
    architectures = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]
    return_values = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": capability,
        "get_device_name": "GPU",
    }
    for name, value in {**return_values, "get_arch_list": architectures}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    if expected_message:
        with pytest.raises(UserError, match=expected_message):
            devices.get_default_device()
    else:
        assert devices.get_default_device().type == "cuda"
