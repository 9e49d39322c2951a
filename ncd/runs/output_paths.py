"""The check that no output overwrites an input, or a file of any pack or run. Every command runs it before any work."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

from ncd.runs import schema
from pipeline.atomic_io import iter_symlink_chain
from pipeline.errors import UserError
from pipeline.pack import format as pack_format

OutputKind = Literal["file", "directory", "root", "parent"]

_MAX_HEADER_BYTES = 2**16


class InputPath(NamedTuple):
    label: str  # the parameter and its value, for messages
    path: Path
    pattern: str = "*"  # the files that are read, if `path` is a directory other than a pack or run


class OutputPath(NamedTuple):
    """A path that is written. Its `kind` is one of:

    - "file": a file, which is replaced.
    - "directory": a directory to which files are added.
    - "root": the directory of one pack or run, which may exist already.
    - "parent": a directory in which packs or runs are created.
    """

    label: str
    path: Path
    kind: OutputKind


class _DirectoryFormat(NamedTuple):
    """How to recognize a pack or a run, even a corrupt or unfinished one, and its files. See docs/format.md."""

    name: str
    header_file: str
    format_id: str  # occurs in `header_file`
    marker_files: tuple[str, ...]  # each identifies the format without `header_file`
    member_pattern: str  # matches the relative paths that the format reserves, whether or not they exist yet

    def matches_directory(self, directory: Path) -> bool:
        if any(os.path.isfile(directory / name) for name in self.marker_files):
            return True
        if os.path.isfile(directory / self.header_file):
            with suppress(OSError), (directory / self.header_file).open("rb") as file:
                return f'"{self.format_id}"'.encode() in file.read(_MAX_HEADER_BYTES)
        return False

    def reserves_path(self, relative_path: Path) -> bool:
        return bool(re.match(f"({self.member_pattern})(/|$)", relative_path.as_posix(), re.IGNORECASE))


_FORMATS = (
    _DirectoryFormat(
        "pack",
        pack_format.MANIFEST,
        pack_format.FORMAT,
        (pack_format.PLAN, pack_format.get_column_path("digests")),
        r"(manifest|zarr)\.json|index|\.unfinished|(train|val|test)(-\d+\.(tar|idx))?",
    ),
    _DirectoryFormat(
        "run",
        "config.json",
        schema.FORMAT,
        ("trained-on.npz",),
        r"(config|finished)\.json|metrics\.jsonl|(model|best)\.safetensors|trained-on\.npz|commands\.txt|\.lock|"
        r"checkpoints|code|trackers|evaluations$|evaluations/(\.lock|[^/]*\.json|[a-z]+-[0-9a-f]{12}[^/]*\.csv)",
    ),
)


def _detect_format(directory: Path) -> _DirectoryFormat | None:
    return next((candidate for candidate in _FORMATS if candidate.matches_directory(directory)), None)


def _is_same_file(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.samefile(second)
    return False


def _iter_aliases(path: Path) -> Iterator[Path]:
    """Yield the absolute paths that lead to `path`'s target. A pack's file or subdirectory can itself be a symlink."""
    for link in iter_symlink_chain(path):
        yield Path(os.path.abspath(link))
        yield Path(os.path.abspath(Path(os.path.realpath(link.parent), link.name)))


def _check_enclosing_directories(output: OutputPath) -> None:
    """Reject `output` if it conflicts with a pack or run that contains it."""
    if output.kind == "root" and _detect_format(output.path):
        return  # it is resumed, not started; its writer rejects a different pack or run
    for alias in dict.fromkeys(_iter_aliases(output.path)):
        for directory in (alias, *alias.parents):
            if (directory_format := _detect_format(directory)) is None:
                continue
            owner = f"the {directory_format.name} {directory}"
            if output.kind in ("root", "parent"):
                raise UserError(f"{output.label} would write a dataset or run inside {owner}. Use a path outside it.")
            if directory_format.reserves_path(alias.relative_to(directory)):
                raise UserError(f"{output.label} belongs to {owner}, and must not be overwritten. Use another path.")


def _iter_input_files(source: InputPath) -> Iterator[Path]:
    """Yield the files that are read from `source`, if it is a directory."""
    if not os.path.isdir(source.path):
        return
    if (directory_format := _detect_format(source.path)) is None:
        yield from source.path.rglob(source.pattern)
        return
    for child in source.path.glob("*"):  # `rglob` alone would skip a subdirectory that is a symlink
        paths = (child, *child.rglob("*"))
        yield from (path for path in paths if directory_format.reserves_path(path.relative_to(source.path)))


def _check_inputs(output: OutputPath, inputs: Sequence[InputPath]) -> None:
    """Reject `output` if it is one of `inputs` or of their files. Comparing inodes covers links and all spellings."""
    path = Path(os.path.realpath(output.path))
    if not (os.path.isfile(path) or os.path.isdir(path)):
        return  # a new file, a pipe or a device
    for source in inputs:
        if output.kind == "directory" and _detect_format(source.path):
            continue  # new files may be added beside those of a pack or run
        if _is_same_file(path, source.path):
            raise UserError(f"{output.label} is also the input {source.label}. Use another path for the output.")
        for file in _iter_input_files(source) if output.kind in ("file", "directory") else ():
            if _is_same_file(path, file if output.kind == "file" else file.parent):
                raise UserError(
                    f"{output.label} {'is' if output.kind == 'file' else 'contains'} {file}, a file of the input "
                    f"{source.label}. Use another path for the output."
                )
    if output.kind == "file" and path.suffix == ".py":  # which modules a user's code imports is not known yet
        raise UserError(f"{output.label} is Python source code, which may be an input. Use another path.")


def check_output_paths(outputs: Sequence[OutputPath], inputs: Sequence[InputPath] = ()) -> None:
    """Raise `UserError` if one of `outputs` conflicts with another, with `inputs`, or with any pack or run."""
    for output in outputs:
        _check_enclosing_directories(output)
        _check_inputs(output, inputs)
    for first, second in combinations(outputs, 2):
        path = os.path.realpath(first.path)
        if path == os.path.realpath(second.path) and (os.path.isfile(path) or not os.path.exists(first.path)):
            raise UserError(f"{first.label} and {second.label} are the same file. Use a different path for each.")
