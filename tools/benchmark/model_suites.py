"""Benchmarks of training and scoring. Only `measure_training` loads data; the others use random pixels."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any

import torch

from ncd.recipes.resolve import ResolvedRecipe
from ncd.recipes.settings import RunSettings
from ncd.studies.timing import create_loading_work
from ncd.studies.workloads import create_scoring_function, create_training_work
from ncd.training.step import TrainStep
from pipeline import Batch, LabelledBatch
from pipeline.console import log_message
from pipeline.problem import CANDIDATES, PANELS
from tools.benchmark.baselines import BASELINES, Baseline, SmallNetwork, create_bare_loop_work
from tools.benchmark.case import BenchmarkCase, Row

_GPU_TRAINER_OPTIONS = {
    "ours, fused and captured": {"fused_kernels": True, "cuda_graph": True},
    "ours, compiled": {"compile": True, "cuda_graph": False},
}


def _create_random_batch(settings: RunSettings, device: torch.device) -> Batch:
    shape = (settings.batch_size, PANELS, settings.image_size, settings.image_size)
    return Batch(torch.randint(256, shape, dtype=torch.uint8, device=device), torch.arange(settings.batch_size))


def _create_steps(case: BenchmarkCase, resolved: ResolvedRecipe) -> dict[str, TrainStep]:
    """Return the default step as "ours", and on a GPU one step for each other distinct execution path."""
    steps = {"ours": case.create_step(resolved)}
    for name, options in _GPU_TRAINER_OPTIONS.items() if case.device.type == "cuda" else ():
        step = case.create_step(resolved, **options)
        if all(step.execution_path != other.execution_path for other in steps.values()):
            steps[name] = step
    return steps


def _describe_steps(steps: Mapping[str, TrainStep]) -> dict[str, Any]:
    paths = {name: step.execution_path._asdict() for name, step in steps.items()}
    return {"precision": steps["ours"].precision, "paths": paths}


def measure_model(case: BenchmarkCase) -> Iterator[Row]:
    """Compare NCD's training step and scoring with the baselines', at the sizes of `case`."""
    resolved = case.resolve_ncd_recipe()
    steps, settings = _create_steps(case, resolved), resolved.settings
    batch = _create_random_batch(settings, case.device)
    baselines = {name: Baseline(settings, case.device, name) for name in BASELINES}
    metadata = {"panels": "random", **_describe_steps(steps)}

    workloads = {name: create_training_work(step, lambda: batch) for name, step in steps.items()}
    workloads |= {name: partial(baseline.train_batch, lambda: batch.panels) for name, baseline in baselines.items()}
    rates = case.timer.measure_rates(workloads)
    yield case.create_row("NCD's training step", "per_second", rates, settings, **metadata)

    scorers = {name: partial(create_scoring_function(step), batch.panels) for name, step in steps.items()}
    workloads = {name: create_loading_work(scorer, 1) for name, scorer in scorers.items()}
    workloads |= {name: partial(baseline.score_batch, batch.panels) for name, baseline in baselines.items()}
    yield case.create_row("NCD's evaluation", "per_second", case.timer.measure_rates(workloads), settings, **metadata)


def measure_cuda_graph(case: BenchmarkCase) -> Iterator[Row]:
    """Compare captured with uncaptured steps on `case`: NCD, its local batch on eight GPUs, and a small model."""
    if case.device.type != "cuda":
        log_message(f"Skipping the graph part: CUDA graphs need a GPU, and the device is {case.device}.")
        return
    full_batch = case.resolve_ncd_recipe()
    local_batch = case.resolve_recipe(batch_size=max(full_batch.settings.batch_size // 8, 2))
    for resolved in (full_batch, local_batch, case.resolve_recipe(recipe="predictive", encoder="convolutions")):
        create_step = partial(case.create_step, resolved, fused_kernels=resolved.recipe is full_batch.recipe)
        steps = {"ours": create_step(cuda_graph=True), "ours without a CUDA graph": create_step(cuda_graph=False)}
        take_batch = repeat(_create_random_batch(resolved.settings, case.device)).__next__
        rates = case.timer.measure_rates({name: create_training_work(step, take_batch) for name, step in steps.items()})
        title = f"captured step of {resolved.recipe.name}"
        yield case.create_row(title, "per_second", rates, resolved.settings, panels="random", **_describe_steps(steps))


def measure_training(case: BenchmarkCase) -> Iterator[Row]:
    """Compare NCD's training with the baselines' on `case`, including data loading."""
    resolved, timer = case.resolve_ncd_recipe(), case.timer
    settings, baseline_rates = resolved.settings, {}
    for name in BASELINES:  # no variable holds the model or its loader, so both are freed after the measurement
        baseline_rates[name] = timer.measure_rate(
            partial(Baseline(settings, case.device, name).train_batch, case.start_baseline_loader(name, settings))
        )
    steps = _create_steps(case, resolved)
    with case.create_loader(resolved) as loader:
        cached_batch = loader.take()
        workloads = {name: create_training_work(step, loader.take) for name, step in steps.items()}
        workloads["ours on a cached batch"] = create_training_work(steps["ours"], lambda: cached_batch)
        rates = timer.measure_rates(workloads)
    if case.device.type == "cuda":
        with case.create_loader(resolved, decode="host") as loader:
            rates["ours, decoded on the host"] = timer.measure_rate(create_training_work(steps["ours"], loader.take))
    rates |= baseline_rates
    yield case.create_row("NCD's training end to end", "per_second", rates, settings, **_describe_steps(steps))


def measure_trainer_overhead(case: BenchmarkCase) -> Iterator[Row]:
    """Compare the trainer's step with a bare loop on a user's model, at the sizes of `case`. Neither is compiled."""
    resolved = case.resolve_recipe(recipe="supervised", model=SmallNetwork)
    step = case.create_step(resolved, compile=False)
    panels, indices = _create_random_batch(resolved.settings, case.device)
    targets = torch.randint(CANDIDATES, [len(panels)], device=case.device)
    batch = LabelledBatch(panels, indices, targets, panels.new_zeros(len(panels), 0, len(case.family.rule_columns)))
    bare_loop = create_bare_loop_work(panels, targets, step.precision)
    rates = case.timer.measure_rates({"ours": create_training_work(step, lambda: batch), "a bare loop": bare_loop})
    metadata = {"panels": "random", "precision": step.precision}
    yield case.create_row("a user's small network", "per_second", rates, resolved.settings, **metadata)
