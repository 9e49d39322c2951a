"""The fused kernels without a GPU: their values in Triton's interpreter, and their compilation for Hopper.

Each runs in a separate process, since Triton chooses between the interpreter and the compiler when it is imported.
"""

import json

import pytest
import torch

from ncd.models.fused import tuning
from ncd.recipes.resolve import resolve_recipe
from pipeline.families import RAVEN
from tests.commands import start_python, wait_for_exit

HOPPER_SHARED_BYTES = 232_448


def run_interpreter_check(check_name):
    output = wait_for_exit(
        start_python("-m", "tests.models.fused.interpret", check_name, env={"TRITON_INTERPRET": "1"})
    )
    return next(json.loads(line) for line in output.splitlines() if line.startswith("{"))


def test_fused_backbone_matches_reference_features_gradients_and_scores():
    errors = run_interpreter_check("backbone")
    assert len(errors) == 22 and all(0 < error < 1e-5 for error in errors.values()), errors


def test_kernels_match_pytorch_at_even_and_odd_sizes_over_several_tiles():
    errors = run_interpreter_check("layers")
    assert len(errors) == 26 and all(error < 1e-5 for error in errors.values()), errors


def test_every_tile_configuration_compiles_for_hopper_and_fits_in_shared_memory():
    output = wait_for_exit(start_python("-m", "tests.models.fused.compile_for_hopper"))
    kernels = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert len({kernel["kernel"] for kernel in kernels}) == 7
    assert all(kernel["shared_bytes"] <= HOPPER_SHARED_BYTES for kernel in kernels)
    assert {kernel["kernel"] for kernel in kernels if not kernel["uses_wgmma"]} == {"_gather_kernel"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"batchnorm": "train"}, "frozen BatchNorm"), ({"image_size": 50}, "50 is not a multiple of 4"), ({}, "Hopper")],
)
def test_unsupported_option_size_or_device_falls_back_to_pytorch(options, expected):
    solver = resolve_recipe(RAVEN, {"image_size": 16, **options}).build_solver(torch.device("cpu")).eval()
    assert expected in solver.find_fusion_obstacle(torch.device("cpu"), "bf16")
    panels = torch.randint(256, (1, 16, *[solver.settings.image_size] * 2), dtype=torch.uint8)
    expected_scores = solver.scores(panels)
    solver.fused_kernels = True
    assert torch.equal(solver.scores(panels), expected_scores)


def test_tile_configs_are_timed_once_per_cache_key(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "do_bench", lambda launch, *_, **__: launch())
    candidates, timed = [tuning.TileConfig(images, 64, 4, 2) for images in (128, 32, 64)], []

    def measure_time(config):
        timed.append(config)
        return config.images

    for key, expected_count in (("H100", 3), ("H100", 3), ("H200", 6)):
        assert tuning._find_fastest_config(measure_time, candidates, key) == candidates[1]
        assert len(timed) == expected_count
