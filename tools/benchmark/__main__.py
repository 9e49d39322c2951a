"""Compare this project's throughput with baselines and other loaders: `python -m tools.benchmark`."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import cv2
import psutil
import torch

from ncd.cli.base import OUTPUT_FILE, POSITIVE, Command, LocationType
from ncd.reports.text import Table
from ncd.runtime.distributed import get_distributed_context
from ncd.runtime.environment import enable_cudnn_benchmark, get_hardware, get_package_versions, read_cpu_field
from ncd.studies.timing import Timer
from pipeline import UserError
from pipeline.atomic_io import write_json
from pipeline.families import FAMILIES
from tools.benchmark import data_suites, layers, model_suites, remote
from tools.benchmark.case import BenchmarkCase, Row
from tools.benchmark.peers import PEERS

PARTS = {
    "packing": data_suites.measure_packing,
    "loading": data_suites.measure_loading,
    "peers": data_suites.measure_peer_loaders,
    "storage": data_suites.measure_slow_storage,
    "remote": remote.measure_remote_epochs,
    "layers": layers.measure_layers,
    "model": model_suites.measure_model,
    "graph": model_suites.measure_cuda_graph,
    "training": model_suites.measure_training,
    "overhead": model_suites.measure_trainer_overhead,
}
_NPZ_DIRECTORY = LocationType(pattern="*.npz")
_HEADER = ["Workload", "Implementation", "Problems", "Ratio (ours / this)", "kB per problem on disk"]
_UNIT_LABELS = {"per_second": "per second", "per_cpu_second": "per CPU second"}


def _read_cpu_seconds() -> float:
    """Return the CPU time of this process and its children, both running and terminated."""
    process = psutil.Process()
    running_seconds = sum(sum(child.cpu_times()[:2]) for child in process.children())
    return float(time.process_time() + sum(process.cpu_times()[2:4]) + running_seconds)


def _format_row(row: Row) -> Iterator[list[str]]:
    """Yield one table line for each rate in `row`."""
    workload = f"{row['what']}; {FAMILIES[row['family']].title}, {row['panels']} panels"
    if "image_size" in row:
        workload += f", {row['image_size']} px{' smoothed' if row['smooth'] else ''}, batch {row['batch_size']}"
    for name, rate in row["rates"].items():
        yield [
            workload if name == "ours" else "",
            name,
            f"{rate[row['unit']]:,.1f} {_UNIT_LABELS[row['unit']]}",
            f"{row['ratios'][name]:.2f}" if name != "ours" else "",
            f"{rate['bytes_a_problem'] / 1e3:.0f}" if "bytes_a_problem" in rate else "",
        ]


def _describe_environment(device: torch.device) -> dict[str, Any]:
    cpu = {"cpu_family": read_cpu_field("cpu family"), "cpu_model": read_cpu_field("model")}
    versions = get_package_versions(*sorted({peer.package for peer in PEERS}))
    return {"hardware": asdict(get_hardware(device)) | cpu, "versions": versions}


@click.command("benchmark", cls=Command, help=__doc__)
@click.option("--pgm", type=_NPZ_DIRECTORY, help="A directory of PGM npz files.  [default: generated panels]")
@click.option("--raven", type=_NPZ_DIRECTORY, help="A directory of RAVEN npz files.  [default: generated panels]")
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, help="[default: all]")
@click.option("--family", "families", type=click.Choice(list(FAMILIES)), multiple=True, help="[default: both]")
@click.option("--problems", type=POSITIVE, default=6000, show_default=True, help="Replicate the files to this count.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=3.0, show_default=True)
@click.option("--repeats", type=POSITIVE, default=3, show_default=True)
@click.option("--image-size", type=POSITIVE, help="[default: the recipe's]")
@click.option("--batch-size", type=POSITIVE, help="[default: the recipe's, but smaller for NCD's model on a CPU]")
@click.option("--out", type=OUTPUT_FILE, help="A JSON file for the results, rewritten after each row.")
def run_benchmark_command(parts: tuple[str, ...], families: tuple[str, ...], out: Path | None, **options: Any) -> None:
    distributed = get_distributed_context()
    if distributed.world_size > 1:
        raise UserError(
            f"Cannot run the benchmark with world size {distributed.world_size}: the baselines use one device. "
            "Run it without a launcher, or use `ncd profile` to measure several processes."
        )
    cv2.setNumThreads(0)  # OpenCV's idle threads spin, which would double the CPU time of the loaders that use it
    timer = Timer(distributed, options["seconds"], options["repeats"], _read_cpu_seconds)
    sizes = options["problems"], options["image_size"], options["batch_size"]
    parameters = {name: options[name] for name in ("problems", "seconds", "repeats")}
    rows: list[Row] = []
    for family in families or FAMILIES:
        with tempfile.TemporaryDirectory() as scratch, enable_cudnn_benchmark():  # also applies to the baselines
            case = BenchmarkCase(FAMILIES[family], options[family], Path(scratch), timer, *sizes)
            for row in (row for part in parts or PARTS for row in PARTS[part](case)):
                rows.append(row)
                if out:
                    write_json(out, {**_describe_environment(case.device), **parameters, "rows": rows})
    lines = [line for row in rows for line in _format_row(row)]
    click.echo(Table(_HEADER, lines, ["Weights are random."]).render("markdown"))


if __name__ == "__main__":
    run_benchmark_command()
