"""Random access to a pack's problems. Records of either container are read by offset and verified by checksum."""

import mmap
import os
import resource
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InvalidProblemError, UserError
from pipeline.families import FAMILIES
from pipeline.pack.format import (
    COLUMNS,
    CORRUPTION_HINT,
    NO_TARGET,
    bits_to_rules,
    compute_record_checksum,
    decompress_record,
    get_column_path,
)
from pipeline.pack.store import LocalStore, Store, open_remote_store
from pipeline.problem import PANELS, SPLITS, Pixels, Problem
from pipeline.remote.transfer import find_file_error
from pipeline.remote.url import PathOrUrl, Url, parse_location
from pipeline.selection import Selection

Indices = NDArray[np.int64]

PARALLEL_READS = 32
# A read from the page cache takes 12 us per record, and threads only slow it. Reads over this budget are I/O-bound.
_SECONDS_PER_RECORD, _GRACE_SECONDS = 40e-6, 1e-3


class Records(NamedTuple):
    """A batch of compressed problems."""

    data: list[NDArray[np.uint8]]  # per problem, 16 length-prefixed LZ4 blocks
    blocks: NDArray[np.int32]  # [B, 16] block sizes, including the prefix


class Sample(NamedTuple):
    """A problem for PyTorch's `DataLoader`, whose default collation supports named tuples but not None."""

    key: str
    split: str
    panels: Pixels
    target: int  # -1 if unlabeled
    group: str
    rules: NDArray[np.uint8]  # all zero if unannotated


class _FileHandle:
    """A descriptor for `path` that closes when its last reference is dropped, so never during another thread's read."""

    descriptor = -1

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self, close: Any = os.close) -> None:  # `os` may be unavailable during interpreter shutdown
        if self.descriptor >= 0:
            close(self.descriptor)


class _ShardReader:
    """A thread-safe reader of the shard files at `paths`, with a bounded cache of file handles."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self.handles: dict[int, _FileHandle] = {}
        self._max_handles = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 1)

    def _get_handle(self, shard: int) -> _FileHandle:
        handle = self.handles.get(shard)
        if handle is None:
            while len(self.handles) >= self._max_handles:
                with suppress(KeyError):  # another thread emptied the cache
                    self.handles.popitem()  # shuffled access is uniform, so the eviction order is irrelevant
            handle = self.handles[shard] = _FileHandle(self._paths[shard])
        return handle

    def read_records(self, rows: NDArray[Any], pool: Executor | None) -> tuple[Records, list[bool]]:
        """Return the records at the index `rows`, and whether each is valid. Switch to `pool` if reads are slow."""
        block_sizes = rows["blocks"].astype(np.int32)
        bounds = [0, *block_sizes.sum(axis=1).cumsum().tolist()]
        buffer = np.empty(bounds[-1], np.uint8)
        data: list[Any] = [buffer[start:end] for start, end in pairwise(bounds)]
        shards, offsets, checksums = (rows[field].tolist() for field in ("shard", "offset", "checksum"))
        is_valid = [False] * len(rows)

        def read_rows(positions: Iterable[int]) -> None:
            for i in positions:
                try:
                    handle = self._get_handle(shards[i])  # the reference keeps the descriptor open
                except FileNotFoundError:
                    continue
                size = os.preadv(handle.descriptor, (data[i],), offsets[i])
                is_valid[i] = size == len(data[i]) and compute_record_checksum(data[i]) == checksums[i]

        deadline = time.perf_counter() + _GRACE_SECONDS
        for i in range(len(rows)):
            if pool is not None and time.perf_counter() > deadline + i * _SECONDS_PER_RECORD:
                starts = range(i, min(i + PARALLEL_READS, len(rows)))
                list(pool.map(read_rows, [range(start, len(rows), PARALLEL_READS) for start in starts]))
                break
            read_rows((i,))
        return Records(data, block_sizes), is_valid


class Pack:
    """A map-style dataset of problems in key order. `pack[index]` and `pack[key]` return a `Problem`.

    Args:
        location: The pack's directory or URL, or an open store. Remote files are cached on first access.
    """

    def __init__(self, location: PathOrUrl | Store) -> None:
        if isinstance(location, Store):
            self.store = location
        else:
            location = parse_location(location)
            self.store = open_remote_store(location) if isinstance(location, Url) else LocalStore(location)
        self.manifest, self.location = self.store.manifest, self.store.location
        self.path = self.store.directory  # for a URL, the pack's directory in the cache
        self.family = FAMILIES[self.manifest.family]
        self._columns: dict[str, NDArray[Any]] = {}
        self._shard_reader = _ShardReader([self.path / shard.path for shard in self.manifest.shards])
        self._unfetched_shards = set(range(len(self.manifest.shards))) if isinstance(self.location, Url) else set()

    def __reduce__(self) -> tuple[type["Pack"], tuple[Store]]:
        return Pack, (self.store,)  # file descriptors are not valid in another process

    @property
    def address(self) -> str:
        """The location that runs and results record: an absolute path, or a URL without secrets."""
        return str(self.location if isinstance(self.location, Url) else self.path.resolve())

    @cached_property
    def targets(self) -> NDArray[np.int64]:
        """The stored index of each problem's correct candidate, or -1 if it is unlabeled."""
        targets = self.get_column("labels")["target"].astype(np.int64)
        targets.flags.writeable = False
        return targets

    def __len__(self) -> int:
        return sum(self.manifest.splits.values())

    def __iter__(self) -> Iterator[Problem]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: int | str) -> Problem:
        index = self.find_index(key) if isinstance(key, str) else range(len(self))[key]
        if index is None:
            raise UserError(f"{self.location} has no problem with key {key}. Use a key such as {self.get_key(0)}.")
        label, bits, manifest = self.get_column("labels")[index], self.get_column("rules")[index], self.manifest
        return Problem(
            key=self.get_key(index),
            split=SPLITS[label["split"]],
            panels=self.decode_records(self.read_records(np.array([index])))[0],
            target=None if label["target"] == NO_TARGET else int(label["target"]),
            family=manifest.family,
            group=manifest.groups[label["group"]],
            rules=bits_to_rules(bits, len(self.family.rule_columns)) if bits.any() else None,
            generator=manifest.generator,
            generator_seed=manifest.generator_seed,
        )

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        """Return the samples at `indices`. PyTorch's `DataLoader` calls this once per batch."""
        rows = np.array([range(len(self))[index] for index in indices])
        labels, groups = self.get_column("labels")[rows].tolist(), self.manifest.groups
        pixels = self.decode_records(self.read_records(rows))
        rules = bits_to_rules(self.get_rule_bits(rows), len(self.family.rule_columns))
        return [
            Sample(self.get_key(int(rows[i])), SPLITS[split], pixels[i], target, groups[group], rules[i])
            for i, (split, target, group) in enumerate(labels)
        ]

    def select(
        self,
        split: str = "all",
        *,
        only: Iterable[str] = (),
        without: Iterable[str] = (),
        fraction: float = 1.0,
        seed: int = 0,
    ) -> Indices:
        """Return the sorted indices of the problems that match the filters. Raise `UserError` if none does.

        Args:
            split: "train", "val", "test" or "all".
            only: Keep problems that match any of these configurations, regimes or rules (see docs/loader.md).
            without: Drop problems that match any of these.
            fraction: The fraction of the matching problems to keep, in (0, 1].
            seed: The seed for `fraction`. For one seed, a smaller fraction is a subset of a larger one.
        """
        return Selection.from_options(self.family, only, without, fraction, seed).select_indices(self, split)

    def get_split_indices(self, split: str) -> Indices:
        """Return the indices of the problems in `split`, which may be "all"."""
        if split == "all":
            return np.arange(len(self))
        if split not in self.manifest.splits:
            raise UserError(f"{self.location} has no '{split}' split. Use {', '.join(self.manifest.splits)} or all.")
        return np.flatnonzero(self.get_column("labels")["split"] == SPLITS.index(split))

    def get_column(self, name: str) -> NDArray[Any]:
        """Return the memory-mapped index column `name`: keys, records, labels, rules or digests."""
        if name not in self._columns:
            self._ensure_file(get_column_path(name), verify_checksum=True)
            self._columns[name] = np.asarray(np.load(self.path / get_column_path(name), mmap_mode="r"))
        return self._columns[name]

    def get_rule_bits(self, indices: Indices) -> NDArray[np.uint16]:
        """Return the `rules` column at `indices`, with the family's filler rows set to zero."""
        bits = self.get_column("rules").take(indices, axis=0)
        bits[..., [row for row in self.family.filler_rows if row < bits.shape[-1]]] = 0
        return bits

    def release_column_pages(self) -> None:
        """Remove the columns' mapped pages from this process's resident set. The next access maps them again."""
        for column in list(self._columns.values()):
            mapping: Any = column
            while not isinstance(mapping, mmap.mmap):
                mapping = mapping.base
            mapping.madvise(mmap.MADV_DONTNEED)

    def get_key(self, index: int) -> str:
        """Return the key of the problem at `index`."""
        return str(self.get_column("keys")[index].decode())

    def find_index(self, key: str) -> int | None:
        """Return the index of the problem with `key`, or None if there is none."""
        keys, encoded_key = self.get_column("keys"), key.encode()
        index = int(np.searchsorted(keys, np.array(encoded_key, keys.dtype)))
        return index if index < len(keys) and keys[index] == encoded_key else None

    def list_files(self, indices: Indices) -> list[str]:
        """Return the paths of the index files and of the shards that contain the problems at `indices`."""
        return [*map(get_column_path, COLUMNS), *self._find_shards(indices).values()]

    def ensure_shards(self, indices: Indices) -> None:
        """Fetch the shards for `indices`. Raise now, rather than during training, if one is missing or truncated."""
        self.store.fetch_files(self.list_files(indices))
        for shard, name in self._find_shards(indices).items():
            self._ensure_file(name, verify_checksum=False)
            self._unfetched_shards.discard(shard)

    def read_records(self, indices: Indices, pool: Executor | None = None) -> Records:
        """Read the compressed records at `indices` and verify their checksums. Slow reads use the threads of `pool`."""
        rows = self.get_column("records")[indices]
        if self._unfetched_shards and not self._unfetched_shards.isdisjoint(rows["shard"].tolist()):
            self.ensure_shards(indices)
        records, is_valid = self._shard_reader.read_records(rows, pool)
        if not all(is_valid):  # a cached shard may have been corrupted or deleted since its download
            for name in self._find_shards(indices[~np.array(is_valid)]).values():
                if not (self.path / name).exists():
                    self._ensure_file(name, verify_checksum=False)
                elif isinstance(self.location, Url):
                    self.store.repair_file(name)
            self._shard_reader.handles.clear()  # they refer to the replaced files
            records, is_valid = self._shard_reader.read_records(rows, pool)
        if not all(is_valid):
            first = is_valid.index(False)
            path, key = self.location / self.manifest.shards[rows["shard"][first]].path, self.get_key(indices[first])
            raise InvalidProblemError(
                f"{path} is corrupt: problem {key} does not match its checksum. {CORRUPTION_HINT}"
            )
        return records

    def decode_records(self, records: Records) -> Pixels:
        """Decompress `records` on the CPU into pixels `[B, 16, S, S]`."""
        size = self.manifest.panel_size
        pixels = np.empty((len(records.data), PANELS, size, size), np.uint8)
        for record, block_sizes, panels in zip(records.data, records.blocks.tolist(), pixels, strict=True):
            panels[:] = decompress_record(record.data, block_sizes, size)
        return pixels

    def _find_shards(self, indices: Indices) -> dict[int, str]:
        """Return the paths, by shard index, of the shards that contain the problems at `indices`."""
        shards = np.flatnonzero(np.bincount(self.get_column("records")["shard"][indices])).tolist()
        return {shard: self.manifest.shards[shard].path for shard in shards}

    def _ensure_file(self, name: str, *, verify_checksum: bool) -> None:
        path, expected = self.path / name, self.manifest.files[name]
        if find_file_error(path, expected, verify_checksum=verify_checksum):
            self.store.repair_file(name)
            if error := find_file_error(path, expected, verify_checksum=verify_checksum):
                raise UserError(f"{self.location / name} {error}. {CORRUPTION_HINT}")


def open_pack(path: PathOrUrl) -> Pack:
    """Open a pack. Only the manifest is read until a problem or an index column is accessed.

    Args:
        path: The pack's directory or URL.
    """
    return Pack(path)
