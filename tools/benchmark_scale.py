"""Measure packing, opening and loading at PGM's full size: `python -m tools.benchmark_scale SOURCE`.

SOURCE is a directory with a few real PGM files. The pack takes about 60 GB under --scratch, and is deleted on exit.
"""

import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click

from ncd.cli.base import OUTPUT_PARENT, PATH, POSITIVE, Command
from pipeline import UserError, open_pack
from tools.replicate import replicate_files

_MAX_HEADROOM_BYTES = 10**10


def _measure_command(*arguments: object) -> dict[str, float]:
    """Run `ncd` with `arguments`. Return its wall time, its CPU time and the peak memory of its largest process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "ncd", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if exit_code := os.waitstatus_to_exitcode(status):
        raise UserError(f"`ncd {arguments[0]}` exited with code {exit_code}. See its error message above.")
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_mb": usage.ru_maxrss / 1e3}


def _measure_reading(path: Path, batch_count: int) -> dict[str, float]:
    """Time opening `path` and loading `batch_count` batches, with at most 256 open files. Call it in a new process."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    start = time.perf_counter()
    pack = open_pack(path)
    pack[len(pack) // 2]
    result = {"open_seconds": time.perf_counter() - start}
    result["open_peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    from pipeline import Loader  # imports torch, which must not count toward open_peak_mb

    batch_size = min(256, pack.manifest.splits["train"] // 2 * 2)
    with Loader(pack, batch_size=batch_size, image_size=96, negatives=4) as loader:
        loader.take()
        start = time.perf_counter()
        problem_count = sum(len(loader.take().indices) for _ in range(batch_count))
        return {**result, "loader_per_second": problem_count / (time.perf_counter() - start)}


def _measure_scale(source: Path, scratch: Path, problem_count: int, batch_count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        files, pack = Path(directory, "npz"), Path(directory, "pack")
        replicate_files(source, files, problem_count)
        packing = _measure_command("pack", files, "--out", pack)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            reading = pool.submit(_measure_reading, pack, batch_count).result()
        return {
            "problems": problem_count,
            "bytes": sum(file.size for file in open_pack(pack).manifest.files.values()),
            "pack": {**packing, "ms_per_problem": 1e3 * packing["seconds"] / problem_count},
            **reading,
            "inspect": _measure_command("inspect", pack),
            "verify": _measure_command("verify", pack),
        }


@click.command("benchmark-scale", cls=Command, help=__doc__)
@click.argument("source", type=PATH)
@click.option("--scratch", type=OUTPUT_PARENT, default=tempfile.gettempdir(), show_default=True)
@click.option("--problems", type=click.IntRange(min=100), default=1_420_000, show_default=True)
@click.option("--batches", type=POSITIVE, default=100, show_default=True, help="The number of batches to load.")
def run_scale_command(source: Path, scratch: Path, problems: int, batches: int) -> None:
    tenth_result = _measure_scale(source, scratch, problems // 10, batches)
    required_bytes = 10 * tenth_result["bytes"] + min(_MAX_HEADROOM_BYTES, 10 * tenth_result["bytes"])
    if shutil.disk_usage(scratch).free < required_bytes:
        raise UserError(
            f"--problems {problems} requires {required_bytes / 1e9:.0f} GB of free space in --scratch {scratch}. "
            "Choose another --scratch directory, or reduce --problems."
        )
    click.echo(json.dumps([tenth_result, _measure_scale(source, scratch, problems, batches)], indent=1))


if __name__ == "__main__":
    run_scale_command()
