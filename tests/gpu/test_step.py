"""Training steps on a GPU. These need no DALI."""

import numpy as np
import pytest
import torch

import ncd
from ncd.recipes.resolve import resolve_recipe
from ncd.runs.schema import TrainerConfig
from ncd.runtime.distributed import get_distributed_context
from ncd.studies.workloads import create_train_step
from pipeline import LabelledBatch
from pipeline.families import PGM
from pipeline.generator.problems import generate
from tests.gpu import GPU_MARKS
from tests.networks import DEVICE_ONLY_RECIPES

pytestmark = GPU_MARKS


def run_step_forbidding_sync(options):
    """Run a warm-up step of the recipe `options`, then one in which any synchronization raises. Return its loss."""
    resolved = resolve_recipe(PGM, {**options, "image_size": 32, "batch_size": 4})
    step = create_train_step(resolved, TrainerConfig(compile=False), get_distributed_context())
    panels = torch.randint(256, (4, 16, 32, 32), dtype=torch.uint8, device="cuda")
    batch = LabelledBatch(panels, torch.arange(4), torch.arange(4, device="cuda"), panels.new_ones(4, 4, 12))
    step.run_step(lambda: batch, 0, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        return step.run_step(lambda: batch, 1, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("options", DEVICE_ONLY_RECIPES.values(), ids=DEVICE_ONLY_RECIPES)
def test_step_does_not_synchronize(options):
    assert run_step_forbidding_sync(options).isfinite()


def test_step_synchronizes_to_extract_regions_on_the_host():
    with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
        run_step_forbidding_sync({"recipe": "predictive", "encoder": "regions"})


def test_builtin_solver_scores_match_cpu():
    panels = np.stack([generate(1, index, "pgm").panels for index in range(8)])
    expected, actual = (ncd.load("builtin:pgm", device=device).scores(panels).softmax(1) for device in ("cpu", "cuda"))
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)
