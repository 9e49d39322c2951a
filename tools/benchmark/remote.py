"""Benchmarks of loading from an object store, download included, against LitData and MosaicML streaming."""

import gc
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from ncd.studies.timing import Rate
from pipeline import Loader
from pipeline.console import log_message
from pipeline.workers import get_core_count
from tools.benchmark import server
from tools.benchmark.case import BenchmarkCase, Row
from tools.benchmark.peers import PEERS, LoaderConfig

_REQUEST_DELAY_SECONDS = 0.02
_LOCAL_NAME = "ours from a local pack"

LoaderFactory = Callable[[Path], AbstractContextManager[Iterable[Sized]]]  # takes an empty cache directory


@contextmanager
def _serve_as_s3(directory: Path) -> Iterator[None]:
    """Make every S3 client read `s3://NAME` from `directory/NAME`, with dummy credentials."""
    command = [sys.executable, server.__file__, str(directory), str(_REQUEST_DELAY_SECONDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            url = f"http://127.0.0.1:{int(process.stdout.readline())}"
            environ = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
            environ |= {"AWS_ENDPOINT_URL": url, "S3_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"}
            environ |= {"AWS_ACCESS_KEY_ID": "any", "AWS_SECRET_ACCESS_KEY": "any", "AWS_DEFAULT_REGION": "us-east-1"}
            with mock.patch.dict(os.environ, environ, clear=True):
                yield
        finally:
            process.kill()


def _time_epochs(open_loader: LoaderFactory, cache_directory: Path, epoch_count: int, min_problems: int) -> list[float]:
    """Return each epoch's problems per second. The first epoch includes the time of `open_loader`."""
    gc.freeze()  # a collection would trigger copy-on-write for all the memory shared with the parent process
    rates, start = [], time.perf_counter()
    with open_loader(cache_directory) as loader:
        for _ in range(epoch_count):
            problem_count = sum(len(batch) for batch in loader)
            if problem_count < min_problems:
                raise RuntimeError(f"The loader yielded {problem_count} problems; expected at least {min_problems}.")
            rates.append(problem_count / (time.perf_counter() - start))
            start = time.perf_counter()
    return rates


@dataclass(frozen=True)
class _PanelLoader:
    """Adapts `loader` to yield only the panels, as the peers do."""

    loader: Loader

    def __iter__(self) -> Iterator[Sized]:
        return (batch.panels for batch in self.loader)


@contextmanager
def _open_pack_loader(location: str, config: LoaderConfig, cache_directory: Path) -> Iterator[_PanelLoader]:
    os.environ["NCD_CACHE"] = str(cache_directory)
    sizes: dict[str, Any] = {"image_size": config.image_size, "batch_size": config.batch_size}
    with Loader(location, "all", training=True, device="cpu", threads=config.worker_count, **sizes) as loader:
        yield _PanelLoader(loader)


def _prepare_loaders(case: BenchmarkCase, config: LoaderConfig) -> dict[str, dict[int, LoaderFactory]]:
    """Write the peers' datasets, and return factories by loader name and worker count. Our workers are threads."""

    def create_factories(open_url: Callable[..., Any], key: Path | str, *counts: int) -> dict[int, LoaderFactory]:
        return {count: partial(open_url, f"s3://{key}", replace(config, worker_count=count)) for count in counts}

    core_count = get_core_count()
    factories = {"ours": create_factories(_open_pack_loader, case.pack.path.name, 1, core_count)}
    for peer in PEERS:
        if peer.open_url and peer.is_installed:
            for module in peer.s3_modules:
                import_module(module)  # before the fork, so that imports are not timed
            directory = peer.write_dataset(case.files, case.scratch_directory / peer.package, config)
            key = directory.relative_to(case.scratch_directory)
            factories[peer.name] = create_factories(peer.open_url, key, 0, core_count, 2 * core_count)
    return factories


def measure_remote_epochs(case: BenchmarkCase) -> Iterator[Row]:
    """Compare epochs of shuffled uint8 batches of `case` from S3, at each loader's fastest worker count in a trial."""
    try:
        import_module("s3fs")
    except ImportError:
        log_message("Skipping the remote part: s3fs is not installed. Install the `s3` extra.")
        return
    settings, cache_directory = case.resolve_recipe(negatives=0).settings, case.scratch_directory / "cache"
    config = LoaderConfig(settings.image_size, settings.batch_size)
    factories = _prepare_loaders(case, config)

    def measure_epochs(name: str, open_loader: LoaderFactory, epoch_count: int = 1) -> list[float]:
        """Run `_time_epochs` in a new process with an empty cache."""
        min_problems = case.problem_count // settings.batch_size * settings.batch_size
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
            rates = executor.submit(_time_epochs, open_loader, cache_directory, epoch_count, min_problems).result()
        shutil.rmtree(cache_directory, ignore_errors=True)
        log_message(f"{name}: {', then '.join(f'{rate:,.0f}' for rate in rates)} problems per second")
        return rates

    os.sync()  # so that no measurement includes the write-back of the served files
    log_message("Measuring epochs from S3.")
    with _serve_as_s3(case.scratch_directory):
        trials = {
            name: {count: measure_epochs(name, factory)[0] for count, factory in by_worker_count.items()}
            for name, by_worker_count in factories.items()
        }
        best_counts = {name: max(rates, key=rates.__getitem__) for name, rates in trials.items()}
        fastest = {name: factories[name][count] for name, count in best_counts.items()}
        local_config = replace(config, worker_count=best_counts["ours"])
        fastest[_LOCAL_NAME] = partial(_open_pack_loader, str(case.pack.path), local_config)
        epoch_counts = {"ours": 2, _LOCAL_NAME: 2}
        repeats = [
            {name: measure_epochs(name, factory, epoch_counts.get(name, 1)) for name, factory in fastest.items()}
            for _ in range(case.timer.repeats)
        ]

    def summarize_epoch(name: str, epoch: int) -> Rate:
        samples = [repeat[name][epoch] for repeat in repeats]
        return {"per_second": statistics.median(samples), "range": [min(samples), max(samples)]}

    rates = {name: summarize_epoch(name, 0) | {"workers": best_counts[name], "trials": trials[name]} for name in trials}
    yield case.create_row("first epoch from S3, at 20 ms a request", "per_second", rates, settings)
    rates = {name: summarize_epoch(name, 1) for name in epoch_counts}
    yield case.create_row("second epoch from S3", "per_second", rates, settings)
