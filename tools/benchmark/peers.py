"""Adapters for the third-party loaders in the benchmark: LitData, MosaicML streaming and FFCV.

Each yields the same batches as our loader, is configured as its documentation advises, and is imported on first use.
"""

import atexit
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from pipeline.errors import UserError
from pipeline.problem import PANELS, Pixels
from pipeline.sources.decode import read_panels
from pipeline.sources.discovery import open_npz

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # read when LitData is imported; the check uses the network

Batches = Generator[Tensor, None, None]

_TARGET_EPOCH_SIZE = 50_000


def _resize_panels(panels: Pixels, size: int, smooth: bool) -> Pixels:
    """Resize `panels` to `[16, size, size]`, by nearest neighbor unless `smooth`."""
    panel_size = panels.shape[-1]
    if panel_size == size:
        return panels
    resized = np.empty((PANELS, size, size), np.uint8)
    if smooth:
        interpolation = cv2.INTER_AREA if size < panel_size else cv2.INTER_LINEAR
        for panel, output in zip(panels, resized, strict=True):
            cv2.resize(panel, (size, size), output, interpolation=interpolation)
    else:  # at 96 px, resizing one stacked image is 25% faster than one call per panel or `ndarray.take`
        stacked = panels.reshape(-1, panel_size)
        cv2.resize(stacked, (size, PANELS * size), resized.reshape(-1, size), interpolation=cv2.INTER_NEAREST)
    return resized


class _Collator:
    def __init__(self) -> None:
        self.batch: Pixels | None = None

    def __call__(self, problems: Sequence[Pixels]) -> Tensor:
        # Reuse the buffer to avoid page faults, except in a worker, which may still be sending the previous batch.
        self.batch = np.stack(problems, out=None if get_worker_info() else self.batch)
        return torch.from_numpy(self.batch)


@dataclass(frozen=True)
class _NpzDataset:
    """The panels of npz `files`, as a peer stores them."""

    files: Sequence[Path]
    image_size: int | None  # None keeps the original size
    smooth: bool

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Pixels]:
        panels = read_panels(open_npz(self.files[index]))
        return (_resize_panels(panels, self.image_size or panels.shape[-1], self.smooth),)


@dataclass(frozen=True)
class LoaderConfig:
    """The batches requested from a loader. With a `worker_count` of 0, it loads in the calling process."""

    image_size: int
    batch_size: int
    worker_count: int = 0
    smooth: bool = False

    def transform_sample(self, sample: dict[str, Pixels]) -> Pixels:
        return _resize_panels(sample["panels"], self.image_size, self.smooth)

    def get_loader_options(self, *, full_epoch: bool = False) -> dict[str, Any]:
        """Return `DataLoader` arguments. `full_epoch` keeps each worker's last partial batch, and does not pin."""
        return {
            "batch_size": self.batch_size,
            "num_workers": self.worker_count,
            "multiprocessing_context": "fork" if self.worker_count else None,  # Python 3.14's default starts slowly
            "collate_fn": _Collator(),
            "drop_last": not full_epoch,
            "pin_memory": not full_epoch and torch.cuda.is_available(),
        }


def _get_repeat_count(problem_count: int) -> int:
    """Return how often to repeat `problem_count` problems per epoch, so that epoch startup does not dominate."""
    return max(1, _TARGET_EPOCH_SIZE // problem_count)


def _repeat_epochs(loader: Iterable[Tensor]) -> Batches:
    while True:
        yield from loader


def _write_litdata(problems: _NpzDataset, directory: Path) -> None:
    from litdata.streaming import Cache  # the writer behind `optimize`, which would stage files outside `directory`

    # On PGM, one frame per problem loads 10% faster than the default frames of 256, and is 4% larger.
    writer = Cache(str(directory), chunk_bytes="64MB", compression="zstd", compression_level="sample")
    for index in range(len(problems)):
        writer[index] = {"panels": problems[index][0]}
    writer.done()
    writer.merge()


def _load_litdata_batches(directory: Path, config: LoaderConfig) -> Batches:
    from litdata import StreamingDataLoader, StreamingDataset

    repeat_count = float(_get_repeat_count(len(StreamingDataset(str(directory)))))
    dataset = StreamingDataset(
        str(directory), shuffle=True, subsample=repeat_count, batch_decode=0, transform=config.transform_sample
    )
    yield from _repeat_epochs(StreamingDataLoader(dataset, **config.get_loader_options()))


@contextmanager
def _open_litdata_url(url: str, config: LoaderConfig, cache_directory: Path) -> Iterator[Iterable[Tensor]]:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # LitData has no option for a server without TLS
    # LitData's docs advise a higher `max_pre_download` for throughput. It downloads at most 8 chunks concurrently.
    dataset = StreamingDataset(
        url, str(cache_directory), shuffle=True, batch_decode=0, max_pre_download=8, transform=config.transform_sample
    )
    yield StreamingDataLoader(dataset, **config.get_loader_options(full_epoch=True))


def _write_mds(problems: _NpzDataset, directory: Path, compression: str | None = None) -> None:
    from streaming import MDSWriter

    shape = ",".join(map(str, problems[0][0].shape))
    with MDSWriter(out=str(directory), columns={"panels": f"ndarray:uint8:{shape}"}, compression=compression) as writer:
        for index in range(len(problems)):
            writer.write({"panels": problems[index][0]})


def _close_mds_dataset(dataset: Any) -> None:
    """Free `dataset`'s shared memory. It has no `close`, and `clean_stale_shared_memory` affects other programs."""
    arrays = [dataset._shard_states, dataset._shard_access_times, dataset._shared_barrier._arr]
    arrays += [dataset._next_epoch.arr, dataset._cache_usage.arr]
    for memory in (dataset._locals_shm, *(array.shm for array in arrays)):
        atexit.unregister(memory.cleanup)
        memory.cleanup()


@dataclass(frozen=True)
class _RandomAccessDataset(Dataset[Pixels]):
    """Indexes a `StreamingDataset`. Iterating over one is slower, because it takes a file lock for each sample."""

    dataset: Any
    config: LoaderConfig

    def __len__(self) -> int:
        return self.dataset.size * _get_repeat_count(self.dataset.size)

    def __getitem__(self, index: int) -> Pixels:
        return self.config.transform_sample(self.dataset[index % self.dataset.size])


def _load_mds_batches(directory: Path, config: LoaderConfig) -> Batches:
    """Yield batches from `directory`, where the library also decompresses each shard on its first read."""
    from streaming import StreamingDataset

    dataset = StreamingDataset(local=str(directory), batch_size=config.batch_size)
    try:
        loader = DataLoader(_RandomAccessDataset(dataset, config), shuffle=True, **config.get_loader_options())
        yield from _repeat_epochs(loader)
    finally:
        _close_mds_dataset(dataset)


@contextmanager
def _open_mds_url(url: str, config: LoaderConfig, cache_directory: Path) -> Iterator[Iterable[Tensor]]:
    """Open `url` as an iterable dataset, because the library does not prefetch shards under random access."""
    from streaming import StreamingDataset

    class ResizedDataset(StreamingDataset):
        def __getitem__(self, index: int) -> Pixels:
            return config.transform_sample(super().__getitem__(index))

    dataset = ResizedDataset(remote=url, local=str(cache_directory), shuffle=True, batch_size=config.batch_size)
    try:
        for stream in dataset.streams:
            stream._downloader.clean_up()  # forked workers would share this connection and mix their responses
        yield DataLoader(dataset, **config.get_loader_options(full_epoch=True))
    finally:
        _close_mds_dataset(dataset)


def _write_ffcv(problems: _NpzDataset, directory: Path) -> None:
    from ffcv.fields import NDArrayField
    from ffcv.writer import DatasetWriter

    field = NDArrayField(np.dtype(np.uint8), problems[0][0].shape)
    DatasetWriter(str(directory / "problems.beton"), {"panels": field}, num_workers=1).from_indexed_dataset(problems)


def _load_ffcv_batches(directory: Path, config: LoaderConfig) -> Batches:
    from ffcv.fields.decoders import NDArrayDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.reader import Reader
    from ffcv.transforms import ToTensor

    path = str(directory / "problems.beton")
    problem_count = Reader(path).num_samples
    torch_thread_count = torch.get_num_threads()
    loader = Loader(
        path,
        config.batch_size,
        num_workers=max(config.worker_count, 1),  # FFCV's workers are threads, and 0 would mean one per core
        order=OrderOption.RANDOM,
        os_cache=True,
        indices=np.tile(np.arange(problem_count, dtype=np.uint64), _get_repeat_count(problem_count)),
        pipelines={"panels": [NDArrayDecoder(), ToTensor()]},
    )
    while True:
        epoch = iter(loader)
        try:
            for (panels,) in epoch:
                yield panels
        finally:
            epoch.close()
            epoch.join()
            torch.set_num_threads(torch_thread_count)  # FFCV overwrites torch's thread count


@dataclass(frozen=True)
class Peer:
    """A third-party loader with one storage format."""

    name: str  # the key in the results
    package: str  # the distribution name
    _write: Callable[[_NpzDataset, Path], None]
    _load: Callable[[Path, LoaderConfig], Batches]
    # Takes the URL of a directory from `write_dataset`, the config and a cache directory. Its epochs are shuffled.
    open_url: Callable[[str, LoaderConfig, Path], AbstractContextManager[Iterable[Tensor]]] | None = None
    s3_modules: tuple[str, ...] = ()  # imported by the peer to read from S3
    stores_resized: bool = False

    @property
    def is_installed(self) -> bool:
        return any(metadata.distributions(name=self.package))

    def _get_dataset_directory(self, root: Path, config: LoaderConfig) -> Path:
        """Name the directory after the stored size and filter, so that it cannot be loaded with different ones."""
        resized_name = f"{config.image_size}px-{'smooth' if config.smooth else 'nearest'}"
        return root / (resized_name if self.stores_resized else "lossless")

    def write_dataset(self, files: Sequence[Path], root: Path, config: LoaderConfig) -> Path:
        """Store npz `files` in a subdirectory of `root`, and return it. Resize as in `config` if `stores_resized`."""
        directory = self._get_dataset_directory(root, config)
        directory.mkdir(parents=True)
        self._write(_NpzDataset(files, config.image_size if self.stores_resized else None, config.smooth), directory)
        return directory

    def load_batches(self, root: Path, config: LoaderConfig) -> Batches:
        """Return an infinite iterator over shuffled uint8 `[B, 16, S, S]` batches from `root`, as `config` specifies.

        A later batch may reuse an earlier one's memory. Close the iterator to stop its workers and free shared memory.
        """
        directory = self._get_dataset_directory(root, config)
        if not directory.is_dir():
            raise UserError(f"{directory} does not exist. Call `write_dataset` with the same image_size and smooth.")
        return self._load(directory, config)


PEERS = (
    Peer(
        "LitData, zstd",
        "litdata",
        _write_litdata,
        _load_litdata_batches,
        open_url=_open_litdata_url,
        s3_modules=("litdata", "boto3", "obstore"),
    ),
    Peer(
        "MosaicML streaming, zstd",
        "mosaicml-streaming",
        partial(_write_mds, compression="zstd"),
        _load_mds_batches,
        open_url=_open_mds_url,
        s3_modules=("streaming", "boto3"),
    ),
    Peer("MosaicML streaming, raw", "mosaicml-streaming", _write_mds, _load_mds_batches, stores_resized=True),
    Peer("FFCV, raw", "ffcv", _write_ffcv, _load_ffcv_batches, stores_resized=True),
)
