"""Encode problems and write them to shards. Each shard has a metadata file, used to resume and to build the index."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline.atomic_io import TEMPORARY_SUFFIX, commit_file, open_atomic, write_bytes
from pipeline.families import FAMILIES, GENERATORS, get_v1_generator_name
from pipeline.pack.containers import CONTAINERS
from pipeline.pack.format import (
    NO_TARGET,
    UNFINISHED,
    FileRecord,
    Shard,
    compress_panels,
    compute_digest,
    compute_record_checksum,
    rules_to_bits,
)
from pipeline.problem import SPLITS, Problem

_WRITEBACK_BYTES = 32 * 2**20


class PackSchema(NamedTuple):
    """The properties that are equal for all problems of a pack. Generator seeds may differ, so they are omitted."""

    family: str
    regime: str
    panel_size: int
    generator: str

    def __str__(self) -> str:
        kind = (
            f"generated {GENERATORS[self.generator].dataset_title}" if self.generator else FAMILIES[self.family].title
        )
        return f"{kind} {self.regime}".strip() + f" at {self.panel_size} px"


class EncodedProblem(NamedTuple):
    key: str
    split: str
    target: int
    group: str
    rules: list[int]
    schema: PackSchema
    generator_seed: int | None
    digest: bytes
    block_sizes: list[int]
    checksum: int
    payload: bytes  # the record with the container's headers, as written to the shard


def encode_problem(problem: Problem, container: str) -> EncodedProblem:
    """Compress and hash `problem`, and serialize it for `container`, a key of `CONTAINERS`."""
    blocks = compress_panels(problem.panels)
    record, block_sizes = b"".join(blocks), [len(block) for block in blocks]
    checksum = compute_record_checksum(record)
    regime = "" if FAMILIES[problem.family].mixes_groups else problem.group
    return EncodedProblem(
        key=problem.key,
        split=problem.split,
        target=NO_TARGET if problem.target is None else problem.target,
        group=problem.group,
        rules=[] if problem.rules is None else rules_to_bits(problem.rules),
        schema=PackSchema(problem.family, regime, problem.panels.shape[-1], problem.generator),
        generator_seed=problem.generator_seed,
        digest=compute_digest(problem),
        block_sizes=block_sizes,
        checksum=checksum,
        payload=CONTAINERS[container].serialize_record(problem, record, block_sizes, checksum),
    )


def get_common_seed(seeds: Iterable[int | None]) -> int | None:
    """Return the value of `seeds` if they are all equal, or else None."""
    distinct = set(seeds)
    return distinct.pop() if len(distinct) == 1 else None


def write_files(directory: Path, contents: dict[str, bytes]) -> dict[str, FileRecord]:
    """Write `contents`, keyed by relative path, under `directory`, and return their manifest entries."""
    for name, content in contents.items():
        write_bytes(directory / name, content)
    return {name: FileRecord(len(content), xxhash.xxh3_64_hexdigest(content)) for name, content in contents.items()}


def _get_metadata_path(directory: Path, split: str, shard_index: int) -> Path:
    return directory / UNFINISHED / f"{split}-{shard_index:06d}.npz"


class ShardMetadata:
    """The metadata file at `path` of a completed shard. `metadata[column]` reads a per-problem column from disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        header = json.loads(self["notes"].item())
        if "generator_seed" not in header:  # written by format version 1, whose shards are identical
            header["traits"][-1] = get_v1_generator_name(header["traits"][-1])
        self.generator_seed: int | None = header.get("generator_seed")
        self.shard, self.schema = Shard(*header["shard"]), PackSchema(*header["traits"])
        self.files = {name: FileRecord(*file) for name, file in header["files"].items()}

    def __getitem__(self, column: str) -> NDArray[Any]:
        with np.load(self._path) as columns:
            return np.asarray(columns[column])


def iter_completed_shards(directory: Path) -> Iterator[ShardMetadata]:
    """Yield the metadata of the shards in `directory` in manifest order, up to each split's first incomplete shard."""
    for split in SPLITS:
        shard_index = 0
        while (metadata_path := _get_metadata_path(directory, split, shard_index)).exists():
            metadata = ShardMetadata(metadata_path)
            sizes = {directory / name: file.size for name, file in metadata.files.items()}
            if not all(path.exists() and path.stat().st_size == size for path, size in sizes.items()):
                break
            yield metadata
            shard_index += 1


class ShardWriter:
    """Write shard `shard_index` of `split`, with up to `shard_size` problems in `container` format, to `directory`."""

    def __init__(self, directory: Path, container: str, split: str, shard_index: int, shard_size: int) -> None:
        self._directory, self._container, self._shard_size = directory, CONTAINERS[container], shard_size
        self._split, self._shard_index = split, shard_index
        self._file = (directory / UNFINISHED / f"{split}{TEMPORARY_SUFFIX}").open("wb", buffering=2**20)
        self._hash = xxhash.xxh3_64()
        self._problems: list[EncodedProblem] = []
        self._source_records: list[tuple[int, int]] = []
        self._offsets = [0]

    @property
    def is_full(self) -> bool:
        return len(self._problems) == self._shard_size

    def _write_bytes(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)

    def add_problem(self, problem: EncodedProblem, position: int, content_hash: int) -> None:
        """Append `problem`. The `position` and `content_hash` of its source record are stored for resuming."""
        self._write_bytes(problem.payload)
        start, end = self._offsets[-1], self._offsets[-1] + len(problem.payload)
        if start // _WRITEBACK_BYTES != end // _WRITEBACK_BYTES:
            # Start writeback now, so that the workers are not idle during one long fsync.
            os.posix_fadvise(self._file.fileno(), max(end - _WRITEBACK_BYTES, 0), 0, os.POSIX_FADV_DONTNEED)
        self._offsets.append(end)
        self._problems.append(problem._replace(payload=b""))
        self._source_records.append((position, content_hash))

    def commit_shard(self) -> None:
        """Write the footer and the metadata, then rename the shard, so that a visible shard is always resumable."""
        problems, directory = self._problems, self._directory
        path = self._container.shard_path_template.format(split=self._split, index=self._shard_index)
        rule_count = max(len(problem.rules) for problem in problems)
        columns: dict[str, Any] = {
            "keys": np.array([problem.key for problem in problems], "S"),
            "offset": np.array(self._offsets[:-1], np.uint64) + np.uint64(self._container.record_offset),
            "end": np.array(self._offsets[1:], np.uint64),
            "checksum": np.array([problem.checksum for problem in problems], np.uint64),
            "blocks": np.array([problem.block_sizes for problem in problems], np.uint32),
            "target": np.array([problem.target for problem in problems], np.int8),
            "group": np.array([problem.group.encode() for problem in problems], "S"),
            "rules": np.array([problem.rules or [0] * rule_count for problem in problems], np.uint16),
            "digests": np.frombuffer(b"".join(problem.digest for problem in problems), np.uint8).reshape(-1, 32),
            "members": np.array(self._source_records, np.uint64),
        }
        footer, sidecar_files = self._container.build_footer(path, columns, self._shard_size)
        self._write_bytes(footer)
        shard_file = FileRecord(self._offsets[-1] + len(footer), self._hash.hexdigest())
        header = {
            "shard": Shard(path, self._split, len(problems)),
            "traits": problems[0].schema,
            "generator_seed": get_common_seed(problem.generator_seed for problem in problems),
            "files": {path: shard_file, **write_files(directory, sidecar_files)},
        }
        (directory / path).unlink(missing_ok=True)
        with open_atomic(_get_metadata_path(directory, self._split, self._shard_index)) as file:
            np.savez(file, notes=json.dumps(header), **columns)
        commit_file(self._file, directory / path)

    def close(self) -> None:
        """Close the temporary file, and delete it unless it was committed."""
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()
        Path(self._file.name).unlink(missing_ok=True)
