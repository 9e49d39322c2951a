"""Estimate a pack's size from its first problems, and compare it with the free disk space."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipeline.console import format_bytes, log_message
from pipeline.errors import UserError, format_option
from pipeline.families import RAVEN
from pipeline.pack.shard_writer import EncodedProblem, ShardMetadata
from pipeline.sources.entries import Source

SAMPLE_SIZE = 1000  # source records; the standard error of real PGM's mean record size is then 1.1%
_INDEX_BYTES = 400  # per problem, approximately: the index, the shard metadata and the container's index

# Lower bounds on the true size, as fractions of the estimate. A source can be sorted by configuration or split, and
# the mean record size of real RAVEN's smallest configuration is 0.58 of its largest.
_REPRESENTATIVE_BOUND, _BIASED_BOUND = 0.9, 0.5


class DiskSpaceCheck:
    """Check that `sources`, less the `completed` shards, fit in `directory`. If not, raise only if `enforce` is set.

    The check runs once per source category, after `SAMPLE_SIZE` of its records, and reads no additional problems.
    Sources that can count their records form one category. For the others the count is extrapolated from `weight`,
    whose bytes per record are comparable only among sources of one `stream_format`.
    """

    def __init__(
        self, sources: Sequence[Source], directory: Path, completed: list[ShardMetadata], *, enforce: bool
    ) -> None:
        self._sources, self._directory, self._enforce = sources, directory, enforce
        self._record_counts: Counter[str] = Counter()  # by category, as are the weights
        self._weights: Counter[str] = Counter()
        self._skipped_count = 0
        self._groups: set[str] = set()
        self._problem_count = sum(metadata.shard.problems for metadata in completed)
        self._written_bytes = sum(metadata.files[metadata.shard.path].size for metadata in completed)

    def add_record(self, source_index: int, weight: int, result: EncodedProblem | UserError | None) -> None:
        """Count a record of `weight` from `source_index`. `result` is None if resumed, or an error if skipped."""
        category = self._sources[source_index].stream_format
        self._record_counts[category] += 1
        self._weights[category] += weight
        if isinstance(result, EncodedProblem):
            self._problem_count += 1
            self._written_bytes += len(result.payload)
            self._groups.add(result.group)
        elif result is not None:
            self._skipped_count += 1
        if self._record_counts[category] == SAMPLE_SIZE and self._problem_count:
            self._check_free_space()

    def _estimate_record_count(self, source: Source) -> float | None:
        """Return None if the category of `source` has not been sampled yet."""
        if source.count_records:
            return source.count_records()
        record_count, weight = self._record_counts[source.stream_format], self._weights[source.stream_format]
        return source.weight * record_count / weight if record_count >= SAMPLE_SIZE and weight else None

    def _check_free_space(self) -> None:
        valid_fraction = 1 - self._skipped_count / self._record_counts.total()
        record_counts = [self._estimate_record_count(source) for source in self._sources]
        problem_count = max(valid_fraction * sum(filter(None, record_counts)), self._problem_count)
        total_bytes = round(problem_count * (self._written_bytes / self._problem_count + _INDEX_BYTES))
        required_bytes, free_bytes = total_bytes - self._written_bytes, shutil.disk_usage(self._directory).free
        is_upper_bound = any(source.weight_includes_excluded for source in self._sources)
        qualifier = "at least about" if None in record_counts else "at most about" if is_upper_bound else "about"
        summary = (
            f"The pack needs {qualifier} {format_bytes(total_bytes)}, of which {format_bytes(required_bytes)} "
            f"is not written yet, and {self._directory} has {format_bytes(free_bytes)} free."
        )
        is_representative = self._groups == {"neutral"} or self._groups.issuperset(RAVEN.groups)
        bound = _REPRESENTATIVE_BOUND if is_representative and not self._skipped_count else _BIASED_BOUND
        if self._enforce and not is_upper_bound and required_bytes * bound > free_bytes:
            raise UserError(
                f"{summary} Free disk space, or set {format_option('out')} (for a URL, NCD_CACHE) to a directory on a "
                f"larger disk. If the file system compresses or grows, pass {format_option('skip_space_check', True)}."
            )
        log_message(f"{summary} It may not fit." if required_bytes > free_bytes else summary)
