"""Training and scoring as workloads for a `Timer`, and the machine's peak rates. This module imports no DALI."""

from collections.abc import Callable
from functools import partial
from itertools import count

import torch
from torch.utils.flop_counter import FlopCounterMode

from ncd.recipes.resolve import ResolvedRecipe
from ncd.recipes.solver import Solver, StepInputs, score_panels
from ncd.runs.schema import TrainerConfig
from ncd.runtime.distributed import DistributedContext
from ncd.runtime.precision import autocast
from ncd.studies.timing import Timer, Work
from ncd.training.step import TrainStep, validate_accumulation
from pipeline import Batch, LabelledBatch

_SCHEDULE_STEPS = 10**9  # more than any measurement runs
_FLOP_BATCH_SIZE = 2  # a full batch in fp32 would not fit a 16 GB GPU


def create_train_step(resolved: ResolvedRecipe, config: TrainerConfig, distributed: DistributedContext) -> TrainStep:
    """Return the step for `resolved` and `config` on `distributed`. Its weights are random, which needs no download."""
    with distributed.sync_errors():
        solver = resolved.build_solver(distributed.device)
        validate_accumulation(solver.train(), config.accumulate)
    return TrainStep(solver, resolved, config, distributed)


def create_training_work(step: TrainStep, take_batch: Callable[[], Batch | LabelledBatch]) -> Work:
    """Return work that runs `step` once on the microbatches from `take_batch`."""
    step_indices = count()

    def run_step() -> int:
        step.run_step(take_batch, next(step_indices), _SCHEDULE_STEPS)
        return step.settings.batch_size // step.distributed.world_size

    return run_step


def create_scoring_function(step: TrainStep) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function from panels `[B, 16, S, S]` to the scores `[B, 8]` of `step`'s solver."""
    return partial(score_panels, step.solver, precision=step.precision)


def count_flops_per_problem(solver: Solver, batch: Batch | LabelledBatch) -> float:
    """Count the convolution and matrix product FLOPs per problem of `solver`'s forward and backward pass on `batch`."""
    panels = batch.panels[:_FLOP_BATCH_SIZE]
    targets, rules = (None if label is None else label[:_FLOP_BATCH_SIZE] for label in (batch.targets, batch.rules))
    with FlopCounterMode(display=False) as counter:
        noise = solver.noise(len(panels), torch.Generator(panels.device))
        solver.loss(StepInputs(panels, noise, targets, rules)).backward()
    solver.zero_grad(set_to_none=False)  # a captured step keeps the addresses of its gradients
    return float(counter.get_total_flops()) / len(panels)


def measure_machine_peaks(timer: Timer, precision: str) -> tuple[float, float]:
    """Return the FLOP/s of a matrix product in `precision`, and the host's copied bytes/s, over `timer`'s ranks."""
    device = timer.distributed.device
    side = 8192 if device.type == "cuda" else 512
    features = torch.randn(side // 16, 256, 8, 8, device=device).contiguous(memory_format=torch.channels_last)
    kernel = torch.randn(256, 256, 1, 1, device=device)
    matrix = torch.randn(side, side, device=device)
    source, target = torch.ones(2**23, dtype=torch.uint8), torch.empty(2**23, dtype=torch.uint8)

    def run_matmul() -> int:
        with autocast(precision, device):
            return 2 * side * (matrix @ matrix).numel()

    def run_conv() -> int:  # a matrix product through the convolution library, which is faster on some processors
        with autocast(precision, device):
            return 2 * 256 * torch.conv2d(features, kernel).numel()

    rates = timer.measure_rates({"matmul": run_matmul, "conv": run_conv, "copy": lambda: len(target.copy_(source))})
    return max(rates["matmul"]["per_second"], rates["conv"]["per_second"]), rates["copy"]["per_second"]
