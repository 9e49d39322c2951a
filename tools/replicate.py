"""Build a large dataset from a few npz files, by hard-linking them under new names."""

import os
import shutil
from pathlib import Path

from pipeline.errors import UserError
from pipeline.families import FAMILIES, PGM, RAVEN
from pipeline.sources.filenames import get_ignored_kind, parse_filename

_MAX_LINKS_PER_COPY = 30_000  # file systems limit the number of hard links to a file


def list_npz_files(directory: Path) -> list[Path]:
    """Return the npz files under `directory`, sorted by path."""
    files = sorted(path for path in directory.rglob("*") if not get_ignored_kind(path.as_posix()))
    if not files:
        raise UserError(f"{directory} contains no npz files. Pass a directory of npz files.")
    return files


def replicate_files(source: Path, output_directory: Path, problem_count: int) -> None:
    """Fill `output_directory` with `problem_count` links to copies of `source`'s files, in official split ratios."""
    files = list_npz_files(source)
    files = files[:: max(len(files) // problem_count, 1)]
    parsed = parse_filename(files[0].name)
    counts = FAMILIES.get(parsed.family, RAVEN).official_counts
    splits = [split for split, count in counts.items() for _ in range(count // min(counts.values()))]
    output_directory.mkdir(parents=True)
    copies: dict[int, str] = {}
    for index in range(problem_count):
        repeat_index, file_index = divmod(index, len(files))
        split = splits[index % len(splits)]
        stem = f"PGM_{parsed.group}_{split}_{index}" if parsed.family == PGM.name else f"RAVEN_{index}_{split}"
        if repeat_index % _MAX_LINKS_PER_COPY:
            os.link(copies[file_index], f"{output_directory}/{stem}.npz")
        else:
            copies[file_index] = shutil.copyfile(files[file_index], f"{output_directory}/{stem}.npz")
