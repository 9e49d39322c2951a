"""Run under a launcher: compare each recipe's Inductor gradients with its eager ones, and print the errors as JSON."""

import json
import sys

import torch
from torch import nn

from ncd.recipes.resolve import resolve_recipe
from ncd.runs.schema import TrainerConfig
from ncd.runtime.distributed import get_distributed_context
from ncd.training.step import TrainStep
from pipeline import Loader, open_pack


class BatchNormNetwork(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(16, 4, 4, 4, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.LazyLinear(8))


RECIPES = {
    "ncd": {"recipe": "ncd", "batchnorm": "train"},
    "regions": {"recipe": "predictive", "image_size": 80, "sets": False},
    "supervised": {"recipe": "supervised", "model": BatchNormNetwork},
}


def compute_gradient(pack, options, distributed, *, compiled):
    """Return the gradient that the first step passes to its optimizers, after the ranks have averaged it."""
    resolved = resolve_recipe(pack.family, {"image_size": 32, "batch_size": 4, "precision": "fp32", **options})
    solver, gradients = resolved.build_solver(distributed.device), []
    if options["recipe"] == "ncd":  # one block in place of eight has every kind of layer, and compiles in seconds
        backbone = solver.network().backbone
        backbone.layer1 = backbone.layer2 = backbone.layer3 = nn.Sequential()
        block = backbone.layer4[0]
        block.conv1, block.downsample[0] = nn.Conv2d(64, 512, 3, 2, 1, bias=False), nn.Conv2d(64, 512, 1, 2, bias=False)
        backbone.layer4 = nn.Sequential(block)
        generator = torch.Generator().manual_seed(0)
        for convolution in (block.conv1, block.downsample[0]):
            nn.init.kaiming_normal_(convolution.weight, generator=generator)
    step = TrainStep(solver, resolved, TrainerConfig(compile=compiled), distributed)
    step.optimizers[0].register_step_pre_hook(
        lambda *_: gradients.extend(parameter.grad.flatten().clone() for parameter in solver.get_trainable_parameters())
    )
    with Loader(pack, batch_size=4, image_size=resolved.settings.image_size, labels=resolved.recipe.labels) as loader:
        step.run_step(loader.take, 0, 10)
    assert step.execution_path.compiled == compiled
    return torch.cat(gradients)


if __name__ == "__main__":
    torch._inductor.config.cpp.simdlen = 1  # scalar code compiles in half the time
    torch._inductor.config.compile_threads = 1
    pack, distributed, errors = open_pack(sys.argv[1]), get_distributed_context(), {}
    for name in sys.argv[2:]:
        expected, actual = (compute_gradient(pack, RECIPES[name], distributed, compiled=flag) for flag in (False, True))
        errors[name] = float((actual - expected).norm() / expected.norm())
    if distributed.is_main:
        print(f"errors: {json.dumps(errors)}")
