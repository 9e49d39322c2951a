"""Generate problems individually, as a source for the pack writer, or as a directory of npz files."""

import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.atomic_io import TEMPORARY_SUFFIX, lock_file, open_atomic, remove_temporary_files, write_bytes
from pipeline.console import create_progress_bar
from pipeline.errors import UserError
from pipeline.families import DEFAULT_GENERATOR, DEFAULT_REGIME, GENERATORS, PGM, PGM_GENERATOR, RAVEN
from pipeline.generator.raven.dataset import RavenDataset
from pipeline.problem import SPLITS, Problem
from pipeline.sources.entries import Source, SourceRecord
from pipeline.sources.filenames import UNFINISHED_MARKER
from pipeline.workers import map_in_processes

if TYPE_CHECKING:
    from pipeline.generator.pgm.dataset import PgmDataset

type GeneratedDataset = RavenDataset | PgmDataset

_LOCK_FILENAME = ".ncd-generate.lock"


def open_dataset(seed: int, dataset: str = DEFAULT_GENERATOR, regime: str = "") -> GeneratedDataset:
    """Return the unbounded data set that `seed`, `dataset` and `regime` identify (see `generate`)."""
    if dataset not in GENERATORS:
        raise UserError(f"Unknown --dataset '{dataset}'. Use one of: {', '.join(GENERATORS)}.")
    if dataset != PGM_GENERATOR.name:
        if regime:
            raise UserError(
                f"--regime {regime} is invalid with --dataset {dataset}: only PGM has regimes. "
                f"Remove --regime, or use --dataset {PGM_GENERATOR.name}."
            )
        return RavenDataset(seed, dataset)
    if regime and regime not in PGM.groups:
        raise UserError(f"Unknown PGM --regime '{regime}'. Use one of: {', '.join(PGM.groups)}.")
    from pipeline.generator.pgm.dataset import PgmDataset  # matplotlib is slow to import

    return PgmDataset(seed, regime or DEFAULT_REGIME)


def validate_problem_count(problem_count: int, dataset: GeneratedDataset) -> None:
    """Raise `UserError` unless the first `problem_count` problems of `dataset` include every split."""
    min_count = 1 + max(map(dataset.split_cycle.index, SPLITS))
    if empty_splits := [split for split in SPLITS if split not in dataset.split_cycle[:problem_count]]:
        raise UserError(
            f"--problems {problem_count} generates no {' or '.join(empty_splits)} problems. "
            f"Set --problems to at least {min_count}."
        )


def generate(seed: int, index: int, dataset: str = DEFAULT_GENERATOR, regime: str = "") -> Problem:
    """Generate one problem, as a pure function of the arguments.

    Args:
        seed: The random seed of the data set.
        index: The problem's index in the data set, from 0. It also determines the split.
        dataset: The published data set to imitate: "iraven", "raven", "raven-fair" or "pgm".
        regime: The PGM regime, "neutral" if empty. It must be empty for the other data sets.
    """
    return open_dataset(seed, dataset, regime).generate_problem(index)


def create_generated_source(
    problem_count: int, seed: int, dataset: str = DEFAULT_GENERATOR, regime: str = ""
) -> Source:
    """Return a `Source` of the first `problem_count` problems for `seed`, `dataset` and `regime`."""
    generated = open_dataset(seed, dataset, regime)

    def iter_records() -> Iterator[SourceRecord]:
        for index in range(problem_count):
            yield SourceRecord(f"problem {index}", 1, 1, partial(generated.generate_problem, index))

    # An unfinished pack identifies its data set by this label alone, so changing the format would prevent resuming.
    label = f"{problem_count} generated problems, seed {seed}"
    if dataset != DEFAULT_GENERATOR:
        label += f", {dataset} {generated.regime}".rstrip()
    return Source(label, "", problem_count, iter_records, count_records=lambda: problem_count)


def _write_npz(directory: Path, dataset: GeneratedDataset, index: int) -> None:
    if (path := directory / dataset.get_npz_path(index)).exists():  # complete, since it was written atomically
        return
    arrays = dataset.generate_npz(index)
    arrays |= {"generated": np.True_, "generator": np.bytes_(dataset.name), "generator_seed": np.int64(dataset.seed)}
    method = zipfile.ZIP_DEFLATED if dataset.compress_npz else zipfile.ZIP_STORED
    with open_atomic(path) as file, zipfile.ZipFile(file, "w", method, compresslevel=1) as npz:
        for key, array in arrays.items():
            with npz.open(f"{key}.npy", "w") as member:
                np.save(member, array)


def _check_npz_directory(directory: Path, command: str) -> None:
    """Raise `UserError` unless `directory` is new, empty, or the unfinished output of `command`."""
    if (marker := directory / UNFINISHED_MARKER).is_file():
        if (saved_command := marker.read_text(errors="replace").strip()) != command:
            raise UserError(
                f"--out {directory} is the unfinished output of `{saved_command}`. Rerun that, or delete the directory."
            )
    elif directory.exists() and (
        not directory.is_dir()
        or any(path.name != _LOCK_FILENAME and not path.match(f".*{TEMPORARY_SUFFIX}") for path in directory.iterdir())
    ):
        raise UserError(f"--out {directory} exists and is not an empty directory. Use a new or empty directory.")


def write_npz_directory(
    directory: Path, problem_count: int, seed: int, workers: int, dataset: str = DEFAULT_GENERATOR, regime: str = ""
) -> None:
    """Write `problem_count` problems for `seed`, `dataset` and `regime` to `directory`, in `workers` processes.

    Until the last file is written, marker files identify the directory as unfinished, and the same call resumes it.
    Each subdirectory has its own marker, because it can be packed or archived alone.
    """
    generated = open_dataset(seed, dataset, regime)
    command = f"ncd generate --npz --problems {problem_count} --seed {seed} --dataset {dataset}"
    command += f" --regime {generated.regime}" if generated.regime else ""
    groups = [generated.regime] if generated.regime else list(RAVEN.groups)[:problem_count]
    markers = [directory / name / UNFINISHED_MARKER for name in ("", *groups)]
    _check_npz_directory(directory, command)
    directory.mkdir(parents=True, exist_ok=True)
    lock_message = f"Another process is writing {directory}. Wait for it to exit, or set --out to another directory."
    with lock_file(directory / _LOCK_FILENAME, lock_message):
        _check_npz_directory(directory, command)  # another process may have written it before the lock was acquired
        remove_temporary_files(directory)
        for marker in markers:
            write_bytes(marker, f"{command}\n".encode())
        with create_progress_bar("Generating", problem_count) as progress_bar:
            for _ in map_in_processes(partial(_write_npz, directory, generated), range(problem_count), workers):
                progress_bar.update()
        for path in (directory / _LOCK_FILENAME, *reversed(markers)):  # resuming requires the top-level marker
            path.unlink(missing_ok=True)
