"""Benchmarks of the data pipeline: packing, loading, other loaders and slow storage."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from ncd.recipes.resolve import ResolvedRecipe
from ncd.studies.timing import Rate, create_loading_work
from ncd.studies.workloads import create_training_work
from pipeline import Batch
from pipeline.console import log_message
from pipeline.transforms import transform_records
from tools.benchmark.baselines import get_worker_count
from tools.benchmark.case import BenchmarkCase, Row
from tools.benchmark.peers import PEERS, LoaderConfig, Peer

_READ_DELAY_SECONDS = 0.002
_LOADER_OVERRIDES: list[dict] = [{}, {"image_size": 80}, {"image_size": 256}, {"smooth": True}, {"batch_size": 8}]


def measure_packing(case: BenchmarkCase) -> Iterator[Row]:
    """Compare packing the files of `case` with only reading them."""
    files, pack_indices = case.files, count()

    def pack_files() -> int:
        pack = case.create_pack(f"packing-{next(pack_indices)}")
        shutil.rmtree(pack.path)
        return len(pack)

    def read_files() -> int:
        return sum(np.load(file)["image"].size > 0 for file in files)

    rates = case.timer.measure_rates({"ours": pack_files, "a bare np.load loop": read_files})
    yield case.create_row("packing", "per_cpu_second", rates)


def _measure_loader(case: BenchmarkCase, resolved: ResolvedRecipe, **loader_options: Any) -> Rate:
    with case.create_loader(resolved, **loader_options) as loader:
        return case.timer.measure_rate(create_loading_work(lambda: loader.take().panels))


def measure_loading(case: BenchmarkCase) -> Iterator[Row]:
    """Compare our loader with the baselines' loaders on `case`, without a model."""
    resolved, is_cuda = case.resolve_recipe(), case.device.type == "cuda"
    rates = {"ours": _measure_loader(case, resolved)}
    rates["ours from Zarr"] = _measure_loader(case, resolved, pack=case.create_pack("zarr", "zarr"))
    if is_cuda:
        rates["ours, decoded on the host"] = _measure_loader(case, resolved, decode="host")
    for name in ("released", "tuned"):
        take_panels = case.start_baseline_loader(name, resolved.settings)
        rates[name] = case.timer.measure_rate(create_loading_work(take_panels, 4 * get_worker_count(resolved.settings)))
    yield case.create_row("loader alone", "per_second" if is_cuda else "per_cpu_second", rates, resolved.settings)


def _describe_storage(case: BenchmarkCase, directory: Path, *, lossless: bool) -> dict[str, Any]:
    total_bytes = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    return {"bytes_a_problem": total_bytes / case.problem_count, "lossless": lossless}


def _measure_peer(case: BenchmarkCase, peer: Peer, config: LoaderConfig) -> Rate:
    """Return the rate of `peer` and its disk usage, which includes any files that it decompresses."""
    variant = f"{config.image_size}-{config.smooth}" if peer.stores_resized else "lossless"
    directory = case.scratch_directory / f"{peer.name} {variant}"
    if not directory.exists():
        peer.write_dataset(case.files, directory, config)
    with closing(peer.load_batches(directory, config)) as batches:
        take_panels = partial(next, batches)
        create_loading_work(take_panels, case.problem_count // config.batch_size)()  # warm-up: compile or decompress
        rate = case.timer.measure_rate(create_loading_work(take_panels))
    return rate | _describe_storage(case, directory, lossless=not peer.stores_resized)


def measure_peer_loaders(case: BenchmarkCase) -> Iterator[Row]:
    """Compare our loader with the installed peers on `case`, without negative answers, which they do not support."""
    from ncd.studies.loader_stages import create_host_feed_work  # imports DALI, which the other parts do not need

    if missing := sorted({peer.package for peer in PEERS if not peer.is_installed}):
        log_message(f"Skipping {', '.join(missing)}: not installed. Install the `peers` dependency group.")
    storage = _describe_storage(case, case.pack.path, lossless=True)
    for overrides in _LOADER_OVERRIDES:
        resolved = case.resolve_recipe(negatives=0, **overrides)
        settings = resolved.settings
        if overrides and settings == case.resolve_recipe(negatives=0).settings:
            continue
        rates = {"ours": _measure_loader(case, resolved) | storage}
        # Without worker processes, a peer uses the least CPU time.
        config = LoaderConfig(settings.image_size, settings.batch_size, worker_count=0, smooth=settings.smooth)
        for peer in PEERS:
            if peer.is_installed and not (overrides and peer.stores_resized):
                rates[peer.name] = _measure_peer(case, peer, config)
        if not overrides:
            with case.create_loader(resolved) as loader:
                host_rate = case.timer.measure_rate(create_host_feed_work(loader))
            rates["our host's part of the GPU path, with no decoding or resizing"] = host_rate | storage
        yield case.create_row("loader beside its peers", "per_cpu_second", rates, settings)


def measure_slow_storage(case: BenchmarkCase) -> Iterator[Row]:
    """Compare our loader with synchronous reads on `case`, delaying every read as a network file system would."""
    original_preadv = os.preadv

    def read_with_delay(*arguments: Any) -> int:
        time.sleep(_READ_DELAY_SECONDS)
        return original_preadv(*arguments)

    resolved = case.resolve_recipe(recipe="predictive", encoder="convolutions")
    step, batch_indices = case.create_step(resolved), count()
    with mock.patch("os.preadv", read_with_delay), case.create_loader(resolved) as loader:

        def load_batch_synchronously() -> Batch:
            indices = loader.indices[loader.batch_sampler.get_positions(next(batch_indices))]
            pixels = transform_records(case.pack.read_records(indices), loader.transform)
            return Batch(torch.from_numpy(pixels).to(case.device), torch.from_numpy(indices))

        baseline_name = "read one by one on the training thread"
        rates = {"ours": case.timer.measure_rate(create_loading_work(lambda: loader.take().panels))}
        rates[baseline_name] = case.timer.measure_rate(lambda: len(load_batch_synchronously().panels))
        yield case.create_row("loader alone, at 2 ms a read", "per_second", rates, resolved.settings)
        cached_batch = loader.take()
        sources = {"ours": loader.take, baseline_name: load_batch_synchronously, "a cached batch": lambda: cached_batch}
        rates = case.timer.measure_rates({name: create_training_work(step, take) for name, take in sources.items()})
    yield case.create_row("predictive training, at 2 ms a read", "per_second", rates, resolved.settings)
