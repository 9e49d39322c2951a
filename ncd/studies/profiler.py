"""`ncd profile`: the throughput of each stage on one pack, the bottleneck, and the epoch time at full scale."""

import resource
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ncd.evaluation.scoring import Scorer
from ncd.recipes.resolve import ResolvedRecipe, resolve_recipe
from ncd.reports.text import Table
from ncd.runs.schema import TrainerConfig
from ncd.runtime.environment import enable_cudnn_benchmark, get_hardware, get_package_versions
from ncd.studies import workloads
from ncd.studies.loader_stages import create_loader_stages
from ncd.studies.timing import Rate, Timer, Work, create_loading_work
from ncd.training.step import TrainStep
from ncd.training.trainer import create_training_loader
from ncd.user_code.loading import run_in_user_scope
from pipeline import Batch, LabelledBatch, Loader, Pack
from pipeline.atomic_io import write_bytes
from pipeline.families import FAMILIES, Family
from pipeline.problem import PANELS

_SMALL_LOCAL_BATCH_SIZE = 4  # for a recipe whose default batch would take a minute on a CPU


def _resolve_for_profiling(
    pack: Pack, overrides: dict[str, Any], config: TrainerConfig, timer: Timer, defaults_for: Family | None = None
) -> ResolvedRecipe:
    """Resolve the recipe with a batch size that fits `pack` and the device, unless `overrides` sets one."""
    resolved, distributed = resolve_recipe(pack.family, {**overrides, "split": "all"}, defaults_for), timer.distributed
    if overrides.get("batch_size"):
        return resolved
    multiple, limit = 2 * distributed.world_size * config.accumulate, resolved.settings.batch_size
    if resolved.recipe.small_cpu_batches and distributed.device.type == "cpu":
        limit = _SMALL_LOCAL_BATCH_SIZE * distributed.world_size
    batch_size = max(min(limit, len(pack)) // multiple, 1) * multiple
    return replace(resolved, settings=replace(resolved.settings, batch_size=batch_size))


def _save_trace(work: Work, path: Path, *, is_main: bool) -> None:
    with torch.profiler.profile() as profiler:
        for _ in range(3):
            work()
    if is_main:
        with tempfile.TemporaryDirectory() as directory:  # the profiler logs a write error instead of raising it
            profiler.export_chrome_trace(f"{directory}/trace.json")
            write_bytes(path, Path(directory, "trace.json").read_bytes())


def _project_epoch(
    family: Family, pack: Pack, overrides: dict[str, Any], config: TrainerConfig, timer: Timer
) -> dict[str, Any]:
    """Estimate an epoch of `family`'s official training set, by training on `pack` with that family's defaults."""
    resolved = _resolve_for_profiling(pack, overrides, config, timer, family)
    if not resolved.code:  # a user's network may accept only one image size
        resolved = _resolve_for_profiling(pack, {**overrides, "image_size": None}, config, timer, family)
    with create_training_loader(pack, resolved, config, timer.distributed) as loader:
        step = workloads.create_train_step(resolved, config, timer.distributed)
        rate = timer.measure_rate(workloads.create_training_work(step, loader.take))["per_second"]
    count, image_size = family.official_totals["train"], resolved.settings.image_size
    return {"problems": count, "image_size": image_size, "per_second": rate, "seconds": count / rate}


def _measure_model_stages(
    resolved: ResolvedRecipe, step: TrainStep, loader: Loader, timer: Timer, trace_path: Path | None
) -> tuple[dict[str, Rate], float]:
    """Return the rates of the model's stages, and the fraction of training time that the host waits for `loader`."""
    seconds = {"loader": 0.0, "total": 0.0}

    def take_timed_batch() -> Batch | LabelledBatch:
        start = time.perf_counter()
        batch = loader.take()
        seconds["loader"] += time.perf_counter() - start
        return batch

    def run_timed_step() -> int:
        start = time.perf_counter()
        problem_count = run_step()
        seconds["total"] += time.perf_counter() - start
        return problem_count

    cached_batch, run_step = loader.take(), workloads.create_training_work(step, take_timed_batch)
    run_step()  # excludes compilation from the measurements
    seconds["loader"] = 0.0
    score_panels = workloads.create_scoring_function(step)
    scorer = Scorer.from_recipe(score_panels, resolved, step.device, step.distributed, loader.decode)
    repeated_indices = np.resize(np.arange(len(loader.pack)), 2**16)  # so that every rank gets full batches
    with scorer.create_loader(loader.pack, repeated_indices) as eval_loader:
        stages = {
            "model alone": workloads.create_training_work(step, lambda: cached_batch),
            "both together": run_timed_step,
            "evaluation": lambda: len(scorer.score(eval_loader.take().panels)),
        }
        rates = timer.measure_rates(stages)
    data_wait_fraction = seconds["loader"] / seconds["total"]
    if trace_path:
        _save_trace(run_step, trace_path, is_main=step.distributed.is_main)
    return rates, data_wait_fraction


def _add_ceilings(stages: dict[str, Rate], step: TrainStep, loader: Loader, timer: Timer) -> None:
    flops_per_second, bytes_per_second = workloads.measure_machine_peaks(timer, step.precision)
    record_bytes = float(loader.pack.get_column("records")["blocks"].sum(dtype="i8")) / len(loader.pack)
    bytes_per_problem = dict.fromkeys(stages.keys() & {"read and checksum", "hand-over to DALI"}, record_bytes)
    if loader.decoder_gpu_index is None:
        bytes_per_problem["decode"] = PANELS * loader.transform.panel_size**2
        bytes_per_problem["resize"] = PANELS * loader.transform.image_size**2
    for name, size in bytes_per_problem.items():
        stages[name]["ceiling"] = bytes_per_second / size
    if flops := workloads.count_flops_per_problem(step.solver, loader.take()):
        stages["model alone"]["ceiling"] = flops_per_second / flops


def _find_bottleneck(stages: dict[str, Rate]) -> str:
    if stages["loader alone"]["per_second"] >= stages["model alone"]["per_second"]:
        return "the model"
    slowest = min(("order", "read and checksum", "decode", "resize"), key=lambda name: stages[name]["per_second"])
    return f"the loader, whose slowest stage is {slowest}"


def profile_pack(
    pack: Pack, overrides: dict[str, Any], config: TrainerConfig, timer: Timer, trace_path: Path | None
) -> dict[str, Any]:
    """Measure training on `pack` with `overrides` and `config`, using `timer`. Write a Chrome trace to `trace_path`."""
    distributed = timer.distributed
    with distributed.sync_errors():
        resolved = _resolve_for_profiling(pack, overrides, config, timer)
        loader = create_training_loader(pack, resolved, config, distributed)
    user_code = resolved.code.values()
    with run_in_user_scope(user_code), distributed.abort_on_rank_failure(), enable_cudnn_benchmark(), loader:
        step = workloads.create_train_step(resolved, config, distributed)
        distributed.log_on_main("Timing the loader")
        stages = timer.measure_rates(create_loader_stages(loader, include_dali=config.decode != "host"))
        stages["loader alone"] = timer.measure_rate(create_loading_work(lambda: loader.take().panels))
        distributed.log_on_main("Timing the model")
        model_stages, data_wait_fraction = _measure_model_stages(resolved, step, loader, timer, trace_path)
        stages |= model_stages
        peak_memory = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, "gpu": None}
        if distributed.device.type == "cuda":
            peak_memory["gpu"] = torch.cuda.max_memory_allocated(distributed.device)
        _add_ceilings(stages, step, loader, timer)
        precision = step.precision
        del step  # frees its memory for the full-scale steps
        distributed.log_on_main("Timing full-scale settings")
        epochs = {name: _project_epoch(family, pack, overrides, config, timer) for name, family in FAMILIES.items()}
    return {
        "data": {"path": str(pack.location), "format": pack.manifest.container, **pack.manifest.dataset_info},
        "settings": replace(resolved.settings, precision=precision).to_dict(),
        "processes": distributed.world_size,
        "repeats": timer.repeats,
        "stages": stages,
        "waiting_share": data_wait_fraction,
        "bottleneck": _find_bottleneck(stages),
        "peak_memory_bytes": peak_memory,
        "projected_epoch": epochs,
        "hardware": asdict(get_hardware(distributed.device)),
        "versions": get_package_versions(),
    }


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_profile(profile: dict[str, Any]) -> str:
    """Format `profile`, the result of `profile_pack`."""
    settings, hardware, rows = profile["settings"], profile["hardware"], []
    for name, rate in profile["stages"].items():
        median, low, high, per_cpu = map(_format_number, (rate["per_second"], *rate["range"], rate["per_cpu_second"]))
        ceiling = _format_number(rate["ceiling"]) if "ceiling" in rate else ""
        rows.append([name, median, f"{low} to {high}", per_cpu, ceiling])
    memory = ", ".join(f"{name} {size / 1e9:.2f} GB" for name, size in profile["peak_memory_bytes"].items() if size)
    notes = [
        f"Bottleneck: {profile['bottleneck']}. Training waits for data {profile['waiting_share']:.1%} of the time.",
        f"Peak memory per process: {memory}.",
    ]
    for family, epoch in profile["projected_epoch"].items():
        dataset = f"{FAMILIES[family].title} ({epoch['problems']:,} problems at {epoch['image_size']} px)"
        notes.append(f"Projected epoch of full {dataset}: {_format_number(epoch['seconds'] / 60)} minutes.")
    table = Table(["Stage", "Problems/s", f"Range of {profile['repeats']}", "Per CPU second", "Ceiling"], rows, notes)
    return (
        f"{profile['data']['dataset']}; recipe {settings['recipe']} with random weights "
        f"at {settings['image_size']} px, batch {settings['batch_size']}, {settings['precision']}\n"
        f"{profile['processes']} process(es) on {hardware['gpu'] or hardware['cpu']}, {hardware['cores']} cores\n\n"
        f"{table.render()}"
    )
