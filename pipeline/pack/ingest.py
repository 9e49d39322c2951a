"""Read source records, encode them in worker processes, and check that they form one consistent dataset."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from pipeline.console import create_progress_bar, log_message
from pipeline.errors import InvalidProblemError, UserError
from pipeline.pack.disk_space import DiskSpaceCheck
from pipeline.pack.shard_writer import EncodedProblem, PackSchema, ShardMetadata, encode_problem
from pipeline.problem import CANDIDATES
from pipeline.sources.decode import LabelRangeError, PixelRangeError, validate_zero_based_labels
from pipeline.sources.entries import EXCLUDED, Source, SourceRecord
from pipeline.workers import get_core_count, map_in_processes


@dataclass(frozen=True)
class PackOptions:
    container: str = "webdataset"  # a key of CONTAINERS
    shard_size: int = 10_000  # problems per shard
    name: str = ""  # the dataset's display name
    family: str = ""  # if set, problems of other families are rejected
    split: str = ""  # if set, problems of other splits are rejected; the sources assign it to files without one
    exclude: tuple[str, ...] = ()  # the glob patterns that the sources exclude
    skip_damaged: bool = False  # skip invalid files, and list them in the manifest
    workers: int = field(default_factory=get_core_count)
    skip_space_check: bool = False  # log the size estimate, but never raise


class RecordInfo(NamedTuple):
    source_index: int
    position: int  # in the concatenation of all sources
    name: str
    weight: int
    is_packed: bool  # stored in a shard that an earlier command completed
    content_hash: int = 0  # of the name, size and bytes; nonzero once the record is read


def create_resume_error(directory: Path, reason: str) -> UserError:
    """Return the error for an unfinished pack in `directory` that cannot be resumed because of `reason`."""
    return UserError(f"The unfinished pack {directory} cannot be resumed: {reason}. Revert that, or delete the pack.")


def _process_record(
    container: str, task: tuple[RecordInfo, SourceRecord]
) -> tuple[RecordInfo, EncodedProblem | UserError | None]:
    """Hash a record and, unless it is already packed, encode it. This runs in a worker process."""
    info, record = task
    try:
        content_hash = xxhash.xxh3_64_intdigest(ascii((record.name, record.size)).encode()) ^ record.checksum()
        problem = None if info.is_packed else encode_problem(record.decode(), container)
        return info._replace(content_hash=content_hash | 1), problem
    except UserError as error:
        return info, error


class Ingester:
    """Encode and validate, under `options`, the problems of `sources` not in the `completed` shards of `directory`."""

    def __init__(
        self, sources: Sequence[Source], directory: Path, options: PackOptions, completed: list[ShardMetadata]
    ) -> None:
        self.skipped: list[dict[str, str]] = []
        self._sources, self._directory, self._options = sources, directory, options
        self._key_hashes: set[int] = set()  # 128-bit hashes use less memory than the keys
        self._first_seen: dict[str, tuple[object, str]] = {}  # a property's first value, and its origin
        self._label_counts: list[Counter[int]] = [Counter() for _ in sources]
        count = max((int(metadata["members"][:, 0].max()) + 1 for metadata in completed), default=0)
        self._packed_hashes, self._packed_targets = np.zeros(count, np.uint64), np.zeros(count, np.int8)  # by position
        for metadata in completed:
            positions, content_hashes = metadata["members"].T
            self._packed_hashes[positions], self._packed_targets[positions] = content_hashes, metadata["target"]
            self._key_hashes.update(map(xxhash.xxh3_128_intdigest, metadata["keys"].tolist()))
            self._validate_schema(metadata.schema, metadata["rules"].shape[1], f"shard {metadata.shard.path}")

    def iter_problems(self, space_check: DiskSpaceCheck | None = None) -> Generator[tuple[RecordInfo, EncodedProblem]]:
        """Yield the problems to write, in source order, and report every record to `space_check`."""
        process_record = partial(_process_record, self._options.container)
        with create_progress_bar("Packing", sum(source.weight for source in self._sources)) as bar:
            for info, result in map_in_processes(process_record, self._iter_records(), self._options.workers):
                bar.set_postfix_str(f"{info.position + 1:,} problems", refresh=False)
                bar.update(min(info.weight, bar.total - bar.n))
                if info.is_packed:
                    if info.content_hash != int(self._packed_hashes[info.position]):
                        reason = f"{self._format_origin(info)} has changed since it was packed"
                        raise create_resume_error(self._directory, reason)
                    self._label_counts[info.source_index][int(self._packed_targets[info.position])] += 1
                elif isinstance(result, EncodedProblem):
                    self._register_problem(info, result)
                    yield info, result
                elif result is not None:
                    self._handle_error(info, result)
                if space_check:
                    space_check.add_record(info.source_index, info.weight, result)
            bar.update(bar.total - bar.n)
        if not self._key_hashes:
            raise UserError(f"--skip-damaged skipped every file of {self._sources[0].label}. Pass a valid source.")
        self._validate_labels()
        self._key_hashes.clear()

    def _iter_records(self) -> Iterator[tuple[RecordInfo, SourceRecord]]:
        position, patterns = 0, " or ".join(map(repr, self._options.exclude))
        for source_index, source in enumerate(self._sources):
            start = position
            for record in source.iter_records():
                is_packed = position < len(self._packed_hashes) and bool(self._packed_hashes[position])
                yield RecordInfo(source_index, position, record.name, record.weight, is_packed), record
                position += 1
            ignored = ", ".join(f"{count:,} {kind}" for kind, count in sorted(source.ignored.items()))
            if position == start and not source.ignored[EXCLUDED]:
                hint = f", only {ignored}. Pass an archive's path, not its directory" if ignored else ". Check the path"
                raise UserError(f"{source.label} contains no npz or parquet files{hint}.")
            if ignored:
                log_message(f"{source.label}: ignored files that are not problems: {ignored}")
        if position < len(self._packed_hashes):
            raise create_resume_error(self._directory, f"the number of source files has dropped to {position:,}")
        if not position:
            raise UserError(f"--exclude {patterns} matches every file, so the pack is empty. Use a narrower glob.")
        if patterns and not any(source.ignored[EXCLUDED] for source in self._sources):
            log_message(f"No file matches --exclude {patterns}.")

    def _format_origin(self, info: RecordInfo) -> str:
        return f"{info.name} (in {self._sources[info.source_index].label})"

    def _validate_schema(self, schema: PackSchema, rule_count: int, origin: str) -> None:
        if self._options.family not in ("", schema.family):
            actual, expected = schema.family.upper(), self._options.family.upper()
            raise UserError(f"{origin} is a {actual} problem, not {expected}. Use tools/pack_{schema.family}.py.")
        for template, value in (("{}", schema), ("annotated with {} rule rows", rule_count)):
            if value and (first := self._first_seen.setdefault(template, (value, origin)))[0] != value:
                raise UserError(
                    f"A pack must contain one dataset, but {origin} is {template.format(value)} and {first[1]} is "
                    f"{template.format(first[0])}. Pack them separately, or omit files with --exclude."
                )

    def _register_problem(self, info: RecordInfo, problem: EncodedProblem) -> None:
        self._validate_schema(problem.schema, len(problem.rules), self._format_origin(info))
        if self._options.split not in ("", problem.split):
            raise UserError(
                f"--split {self._options.split} conflicts with {self._format_origin(info)}, whose path specifies the "
                f"split {problem.split}. Remove --split, rename the files, or omit them with --exclude."
            )
        if (key_hash := xxhash.xxh3_128_intdigest(problem.key.encode())) in self._key_hashes:
            raise UserError(
                f"{self._format_origin(info)} has the duplicate key {problem.key}. RAVEN's variants use the same "
                "file names: pack each dataset separately, and omit copies with --exclude."
            )
        self._key_hashes.add(key_hash)
        self._label_counts[info.source_index][problem.target] += 1

    def _handle_error(self, info: RecordInfo, error: UserError) -> None:
        message = f"{self._format_origin(info)}: {str(error).rstrip('.')}."
        if not isinstance(error, InvalidProblemError):
            raise UserError(message)
        if not self._options.skip_damaged:
            if isinstance(error, LabelRangeError | PixelRangeError):  # these already suggest a fix that loses no files
                raise UserError(message)
            raise UserError(f"{message} Replace or remove the file, omit it with --exclude, or pass --skip-damaged.")
        log_message(f"Skipped {message}")
        self.skipped.append({"file": info.name, "reason": str(error)})
        if isinstance(error, LabelRangeError):
            self._label_counts[info.source_index][CANDIDATES] += 1

    def _validate_labels(self) -> None:
        """Validate each source's labels. Single-file sources are too small a sample, so they are pooled."""
        pooled_counts: Counter[int] = Counter()
        for source, counts in zip(self._sources, self._label_counts, strict=True):
            if counts.total() == 1:
                pooled_counts += counts
            else:
                validate_zero_based_labels(counts, source.label)
        validate_zero_based_labels(pooled_counts, "the files")
