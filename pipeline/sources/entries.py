"""The packer's interface to a source, and the filter and file entries from which its records are built."""

import os
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import xxhash

from pipeline.errors import InvalidProblemError, UserError
from pipeline.problem import Pixels, Problem
from pipeline.remote.url import Location
from pipeline.sources.decode import SourceDefaults, read_pixels, read_problem
from pipeline.sources.filenames import UNFINISHED_MARKER, get_ignored_kind
from pipeline.sources.layout_detection import Layout, detect_layout, is_layout_conclusive
from pipeline.sources.npz import BytesLike, NpzReader, check_size

EXCLUDED = "excluded"  # the key in `Source.ignored` for files that match `--exclude`
_LAYOUT_SAMPLE_SIZE = 32  # the number of images from which a source's layout is detected


class SourceRecord(NamedTuple):
    """One problem that is not yet decoded. Its callables are pickled and called in a worker."""

    name: str  # the path inside the source
    size: int
    weight: int  # its contribution to `Source.weight`
    decode: Callable[[], Problem]
    checksum: Callable[[], int] = int  # of the content; the default returns 0, for content that the signature covers


@dataclass(frozen=True)
class Source:
    """A stream of records with a deterministic order."""

    label: str  # identifies the source in messages and in a resumed pack's plan
    signature: str  # changes when the names or sizes of its files change
    weight: int  # the progress bar's total
    iter_records: Callable[[], Iterator[SourceRecord]]
    ignored: Counter[str] = field(default_factory=Counter)  # file counts by kind; complete after iteration
    name: str = ""  # the dataset name, if the source stores one
    # For the pack size estimate, a source sets either `count_records` or `stream_format`.
    count_records: Callable[[], int] | None = None
    stream_format: str = ""  # equal for sources that have a similar `weight` per record
    weight_includes_excluded: bool = False  # `weight` covers an unknown number of excluded files


def _make_relative_glob(glob: str, root: str) -> str:
    """Strip a leading `root`, which shell completion adds, and a leading "**/", since globs match at any depth."""
    glob = glob.rstrip("/").removeprefix("./")
    if glob.startswith(f"{root}/"):
        return glob.removeprefix(f"{root}/")
    if os.path.abspath(glob).startswith(f"{root}/") and os.path.abspath(".") != root:
        return os.path.abspath(glob).removeprefix(f"{root}/")
    return glob.removeprefix(f"{os.path.basename(root)}/").removeprefix("**/")


def create_unfinished_source_error(source: Location, marker_path: object) -> UserError:
    """Return the error for a `source` whose files are incomplete, as the marker file at `marker_path` shows."""
    return UserError(
        f"{source} is unfinished: `ncd generate --npz` was interrupted or is still running, and left {marker_path}. "
        "Rerun that command to complete the files, then pack them."
    )


class FileFilter:
    """Applies the `--exclude` `globs` to paths inside the source at `root`, and counts ignored files by kind."""

    def __init__(self, globs: Sequence[str], root: Location) -> None:
        self.ignored: Counter[str] = Counter()
        self._root = root
        self._patterns = [re.compile(translate(_make_relative_glob(glob, str(root)))) for glob in globs]

    def matches_glob(self, path: str) -> bool:
        """Return whether a glob matches any consecutive components of `path`, such as "b/c" in "a/b/c/d"."""
        if not self._patterns:
            return False
        parts = [part for part in path.split("/") if part not in ("", ".")]
        subpaths = ["/".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end)]
        return any(pattern.match(subpath) for pattern in self._patterns for subpath in subpaths)

    def exclude_path(self, path: str) -> bool:
        """Return whether a glob matches `path`, and count a match in `ignored`."""
        if is_excluded := self.matches_glob(path):
            self.ignored[EXCLUDED] += 1
        return is_excluded

    def ignore_path(self, path: str, kind: str) -> None:
        """Count `path` in `ignored` as `kind`. Raise if it marks an unfinished directory that no glob matches."""
        directory, _, filename = path.rpartition("/")
        if filename == UNFINISHED_MARKER and not self.matches_glob(directory):
            raise create_unfinished_source_error(self._root, path)
        self.ignored[kind] += 1

    def accept_member(self, path: str) -> bool:
        """Return whether archive member `path` is an npz file that no glob matches. Count others in `ignored`."""
        if kind := get_ignored_kind(path):
            self.ignore_path(path, kind)
            return False
        return not self.exclude_path(path)


def get_loaded_bytes(data: bytes, size: int) -> BytesLike:
    """Return `data`, which the main process has read, or raise if the file's `size` was too large to read it."""
    check_size(size)
    return data


class FileEntry:
    """An npz file, described as in `SourceRecord`. `load` returns its bytes, once, in the process that needs them."""

    def __init__(self, name: str, size: int, weight: int, load: Callable[[], BytesLike]) -> None:
        self.name, self.size, self.weight, self._load = name, size, weight, load

    @cached_property
    def data(self) -> BytesLike:
        return self._load()

    def _compute_checksum(self) -> int:
        return xxhash.xxh3_64_intdigest(self.data)

    def _decode_problem(self, defaults: SourceDefaults) -> Problem:
        return read_problem(NpzReader(self.data), self.name, defaults)

    def to_record(self, defaults: SourceDefaults) -> SourceRecord:
        """Return a record that decodes this file with `defaults`."""
        decode = partial(self._decode_problem, defaults)
        return SourceRecord(self.name, self.size, self.weight, decode, self._compute_checksum)


def detect_source_layout(entries: Generator[FileEntry, None, None]) -> Layout | None:
    """Detect the layout from the first `entries`, so that it is the same in every worker and after every resume."""
    images: list[Pixels] = []
    with closing(entries):
        for entry in islice(entries, 8 * _LAYOUT_SAMPLE_SIZE):  # some entries may be auxiliary files
            with suppress(InvalidProblemError):  # it is reported when the entry is packed
                images.append(read_pixels(NpzReader(entry.data)))
            if len(images) == _LAYOUT_SAMPLE_SIZE or (len(images) == 1 and is_layout_conclusive(images[0])):
                break
    return detect_layout(images)
