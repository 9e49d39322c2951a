"""Measure data-parallel scaling: `accelerate launch -m tools.scaling --data PACK --out FILE.json`.

It trains with PGM's settings and the paper's batch size on each rank. Efficiency is the throughput with gradient
synchronization divided by the throughput without it.
"""

from pathlib import Path
from typing import Any

import click

from ncd.cli.base import OUTPUT_FILE, POSITIVE, Command, data_option
from ncd.recipes.resolve import resolve_recipe
from ncd.runs.schema import TrainerConfig
from ncd.runtime.distributed import get_distributed_context
from ncd.runtime.environment import enable_cudnn_benchmark
from ncd.studies.timing import Timer
from ncd.studies.workloads import create_train_step, create_training_work
from pipeline import Loader
from pipeline.atomic_io import write_json
from pipeline.families import PGM


@click.command("scaling", cls=Command, help=__doc__)
@data_option
@click.option("--out", type=OUTPUT_FILE, required=True)
@click.option("--image-size", type=POSITIVE)
@click.option("--batch-size", type=POSITIVE, help="The batch size of each rank.")
@click.option("--seconds", type=float, default=2.0)
@click.option("--repeats", type=POSITIVE, default=3)
def run_scaling_command(data: Path, out: Path, seconds: float, repeats: int, **overrides: int | None) -> None:
    distributed = get_distributed_context()
    local = resolve_recipe(PGM, overrides).settings
    resolved = resolve_recipe(PGM, {**overrides, "batch_size": local.batch_size * distributed.world_size})
    step = create_train_step(resolved, TrainerConfig(), distributed)
    options: dict[str, Any] = {"batch_size": local.batch_size, "image_size": local.image_size}
    options["negatives"] = local["negatives"]
    loader = Loader(data, "all", **options, seed=distributed.rank, world_size=1, device=distributed.device)
    with distributed.abort_on_rank_failure(), enable_cudnn_benchmark(), loader:
        run_step = create_training_work(step, loader.take)

        def run_step_without_sync() -> int:
            with step.no_sync():
                return run_step()

        timer = Timer(distributed, seconds, repeats)
        rates = timer.measure_rates({"together": run_step, "apart": run_step_without_sync})
    if distributed.is_main:
        efficiency = rates["together"]["per_second"] / rates["apart"]["per_second"]
        write_json(out, {"processes": distributed.world_size, **rates, "efficiency": efficiency})


if __name__ == "__main__":
    run_scaling_command()
