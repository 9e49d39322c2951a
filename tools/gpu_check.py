"""Run the GPU tests and benchmarks within 20 minutes, and write one JSON report: `make gpu-check`.

It downloads nothing: the panels are generated and the weights are random. Each part runs in a separate process, and
is reported even if another fails. With several GPUs it takes up to 3 minutes more.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch

from ncd.cli.base import OUTPUT_FILE, Command
from ncd.runtime.environment import get_hardware, get_package_versions
from pipeline.atomic_io import write_json
from pipeline.console import log_message
from pipeline.devices import get_default_device
from pipeline.errors import UserError
from pipeline.families import PGM
from pipeline.generator.problems import create_generated_source
from pipeline.pack.writer import PackOptions, write_pack

_BUDGET_SECONDS, _SCALING_SECONDS = 1180, 180
_ROOT = Path(__file__).parent.parent


class Part(NamedTuple):
    """One subprocess of the check."""

    name: str
    weight: int  # its relative allocation of the remaining time
    arguments: list[object]  # for `python -m`
    result_path: Path | None = None
    pack_path: Path | None = None  # a pack to generate before the part runs


PART_NAMES = (
    *("loader-tests", "loading", "kernel-tests", "step-tests", "layers", "model", "graph"),
    *("ncd-run", "training", "predictive-run", "scaling"),
)


def _create_parts(scratch: Path, tiny: bool, device_count: int) -> Iterator[Part]:
    """Yield the parts in order. The loader's compile nothing and come first, so that a short run still has results."""
    sizes = ["--image-size", 32, "--batch-size", 4] if tiny else []
    timing = ["--seconds", 0.01, "--repeats", 1] if tiny else ["--seconds", 1, "--repeats", 3]
    pack, problem_count = scratch / "pack", 20 if tiny else 1400

    def create_test_part(name: str, weight: int, *files: str) -> Part:
        return Part(name, weight, ["pytest", "-q", "-m", "gpu", *(f"tests/gpu/{file}" for file in files)])

    def create_benchmark_part(name: str, weight: int) -> Part:
        result_path = scratch / f"{name}.json"
        options = ["--part", name, "--problems", problem_count, "--out", result_path, *sizes, *timing]
        return Part(name, weight, ["tools.benchmark", *options, *(["--family", PGM.name] if tiny else [])], result_path)

    def create_training_part(recipe: str, *options: object) -> Part:
        run_directory = scratch / recipe
        steps = ["--steps", 2, "--log-every", 1] if tiny else ["--steps", 60]
        command = ["ncd", "train", "--data", pack, "--out", run_directory, "--recipe", recipe, *options, *steps, *sizes]
        return Part(f"{recipe}-run", 4, command, run_directory / "metrics.jsonl", pack)

    yield create_test_part("loader-tests", 2, "test_loader.py")
    yield create_benchmark_part("loading", 4)
    yield create_test_part("kernel-tests", 6, "test_fused_kernels.py")  # each fast path is tested before it is timed
    yield create_test_part("step-tests", 8, "test_step.py", "test_cuda_graph.py")
    yield create_benchmark_part("layers", 3)
    yield create_benchmark_part("model", 10)  # caches both compiled shapes for the later single-process parts
    yield create_benchmark_part("graph", 6)
    yield create_training_part("ncd", "--weights", "random")
    yield create_benchmark_part("training", 5)
    yield create_training_part("predictive")
    if device_count > 1:
        result_path = scratch / "scaling.json"
        launcher = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", device_count, "-m", "tools.scaling"]
        # DDP splits the graph differently, so this part cannot use the compilation cache.
        yield Part("scaling", 10, [*launcher, "--data", pack, "--out", result_path, *sizes, *timing], result_path, pack)


def _read_result(path: Path | None) -> Any:
    if path is None or not path.exists():
        return None
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    return json.loads(path.read_bytes())


def _run_part(part: Part, timeout_seconds: float) -> dict[str, Any]:
    start, command = time.monotonic(), [sys.executable, "-m", *map(str, part.arguments)]
    with subprocess.Popen(
        command, cwd=_ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=timeout_seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}\nKilled after the timeout of {timeout_seconds:.0f} s."
    return {
        "ok": process.returncode == 0,
        "seconds": time.monotonic() - start,
        "result": _read_result(part.result_path),
        "output": output[-3000:],
    }


@click.command("gpu-check", cls=Command, help=__doc__)
@click.option("--out", type=OUTPUT_FILE, default="gpu-check.json", show_default=True)
@click.option("--tiny", is_flag=True, help="Use sizes small enough for a CPU. The rates are not meaningful.")
@click.option("--part", "names", type=click.Choice(PART_NAMES), multiple=True, help="[default: all]")
def run_gpu_check_command(out: Path, tiny: bool, names: tuple[str, ...]) -> None:
    device, device_count = get_default_device(), torch.cuda.device_count()
    deadline = time.monotonic() + _BUDGET_SECONDS + (_SCALING_SECONDS if device_count > 1 else 0)
    if "scaling" in names and device_count < 2:
        raise UserError(f"--part scaling requires at least 2 GPUs, but found {device_count}. Remove --part scaling.")
    if device.type != "cuda" and not tiny:
        raise UserError("PyTorch found no GPU. Run on a machine with a GPU, or pass --tiny to test the code on a CPU.")
    report: dict[str, Any] = {"panels": "generated", "weights": "random", "tiny": tiny, "parts": {}}
    report |= {"hardware": asdict(get_hardware(device)), "versions": get_package_versions()}
    log_message("The panels are generated and the weights are random.")
    with tempfile.TemporaryDirectory() as scratch:
        parts = [part for part in _create_parts(Path(scratch), tiny, device_count) if not names or part.name in names]
        for index, part in enumerate(parts):
            if part.pack_path and not part.pack_path.exists():
                write_pack([create_generated_source(20 if tiny else 1400, 0)], part.pack_path, PackOptions(workers=1))
            fraction = min(1.5 * part.weight / sum(remaining.weight for remaining in parts[index:]), 1)
            report["parts"][part.name] = outcome = _run_part(part, fraction * (deadline - time.monotonic()))
            log_message(f"{part.name}: {'ok' if outcome['ok'] else 'FAILED'} in {outcome['seconds']:.0f} s")
            write_json(out, report)
    if failed := [name for name, outcome in report["parts"].items() if not outcome["ok"]]:
        raise UserError(f"These parts failed: {', '.join(failed)}. See their output in {out}.")
    click.echo(out)


if __name__ == "__main__":
    run_gpu_check_command()
