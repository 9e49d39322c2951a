"""Write a pack from sources: the shards, then the index, then the manifest. Writing is streaming and resumable."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.atomic_io import compute_file_checksum, lock_file, open_atomic, remove_temporary_files, write_json
from pipeline.console import log_message
from pipeline.errors import UserError
from pipeline.pack.containers import CONTAINERS
from pipeline.pack.disk_space import DiskSpaceCheck
from pipeline.pack.format import (
    LABEL_DTYPE,
    MANIFEST,
    PLAN,
    RECORD_DTYPE,
    UNFINISHED,
    VERSION,
    FileRecord,
    compute_fingerprint,
    get_column_path,
    serialize_manifest,
)
from pipeline.pack.ingest import Ingester, PackOptions, create_resume_error
from pipeline.pack.reader import Pack, open_pack
from pipeline.pack.shard_writer import ShardMetadata, ShardWriter, get_common_seed, iter_completed_shards, write_files
from pipeline.problem import SPLITS
from pipeline.remote.transfer import find_file_error
from pipeline.sources.entries import Source


def write_pack(sources: Sequence[Source], directory: Path, options: PackOptions) -> Pack:
    """Pack `sources` into `directory` with `options`. Resume an unfinished pack, and only verify a complete one."""
    working_directory, name = directory / UNFINISHED, options.name or sources[0].name
    if len(names := sorted({source.name for source in sources if source.name})) > 1:
        raise UserError(f"A pack must contain one dataset, but got {' and '.join(names)}. Pack them separately.")
    if (directory / MANIFEST).exists():
        _verify_existing_pack(open_pack(directory), Ingester(sources, directory, options, []), options, name)
        shutil.rmtree(working_directory, ignore_errors=True)  # remains if the writer was killed after the manifest
        return open_pack(directory)
    is_new = not directory.exists()
    if not is_new and not working_directory.is_dir() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} already exists and is not a pack. Set --out to a new or empty directory.")
    working_directory.mkdir(parents=True, exist_ok=True)
    lock_message = f"Another process is writing {directory}. Wait for it to exit, or set --out to another directory."
    with lock_file(working_directory / "lock", lock_message):
        try:
            completed = _load_resumable_shards(sources, directory, options)
            ingester = Ingester(sources, directory, options, completed)
            space_check = DiskSpaceCheck(sources, directory, completed, enforce=not options.skip_space_check)
            _write_shards(ingester, directory, options, completed, space_check)
            _write_manifest(directory, options, name, ingester.skipped)
        except BaseException as error:
            if next(iter_completed_shards(directory), None) is None:  # nothing can be resumed, so remove the output
                _remove_incomplete_shards(directory)
                shutil.rmtree(working_directory)
                if is_new:
                    with suppress(OSError):
                        directory.rmdir()
            if isinstance(error, OSError):
                raise UserError(f"Cannot write {directory}: {error.strerror}. Fix the cause and rerun.") from None
            raise
        shutil.rmtree(working_directory, ignore_errors=True)
    return open_pack(directory)


def _verify_existing_pack(pack: Pack, ingester: Ingester, options: PackOptions, name: str) -> None:
    """Raise `UserError` unless `pack` is valid and equals the pack that the other arguments would produce."""
    manifest, problem_count = pack.manifest, 0
    mismatch = UserError(f"{pack.path} already contains a different pack. Delete it, or set --out to a new directory.")
    if (manifest.container, manifest.shard_size, manifest.name) != (options.container, options.shard_size, name):
        raise mismatch
    for _, problem in ingester.iter_problems():
        index = pack.find_index(problem.key)
        if index is None or pack.get_column("digests")[index].tobytes() != problem.digest:
            raise mismatch
        problem_count += 1
    if problem_count != len(pack):
        raise mismatch
    for path, expected in manifest.files.items():
        if error := find_file_error(pack.path / path, expected, verify_checksum=True):
            raise UserError(f"{pack.path / path} {error}. Delete {pack.path} and rerun the command.")
    log_message(f"{pack.path} already contains these problems.")


def _load_resumable_shards(sources: Sequence[Source], directory: Path, options: PackOptions) -> list[ShardMetadata]:
    """Return the completed shards after checking the saved plan. If there are none, save a new plan."""
    plan = {  # the keys are stored in plan.json, and appear in error messages
        "the format version": VERSION,
        "--format": options.container,
        "--shard-size": options.shard_size,
        "--split": options.split,
        "--exclude": sorted(set(options.exclude)),
        "the list of sources": [source.label for source in sources],
        **{f"the signature of the names and sizes in {source.label}": source.signature for source in sources},
    }
    if not (completed := list(iter_completed_shards(directory))):
        _remove_incomplete_shards(directory)
        write_json(directory / PLAN, plan)
        return []
    saved_plan = json.loads((directory / PLAN).read_bytes())
    if saved_plan["the format version"] < VERSION:  # the versions differ only in the manifest, which is written last
        del saved_plan["the format version"]
    for key, saved_value in saved_plan.items():
        if plan.get(key) != saved_value:
            raise create_resume_error(directory, f"{key} has changed from {saved_value!r} to {plan.get(key)!r}")
    remove_temporary_files(directory)
    log_message(f"Resuming with {len(completed)} completed shards.")
    return completed


def _remove_incomplete_shards(directory: Path) -> None:
    """Remove the files of a writer that completed no shard, and no other files."""
    for split in SPLITS:
        for path in (*(directory / UNFINISHED).glob(f"{split}*"), *directory.glob(f"{split}-*.idx")):
            path.unlink()
    remove_temporary_files(directory)


def _write_shards(
    ingester: Ingester, directory: Path, options: PackOptions, completed: list[ShardMetadata], check: DiskSpaceCheck
) -> None:
    shard_counts = Counter(metadata.shard.split for metadata in completed)
    writers: dict[str, ShardWriter] = {}
    try:
        with closing(ingester.iter_problems(check)) as problems:
            for info, problem in problems:
                if (split := problem.split) not in writers:
                    shard_index = shard_counts[split]
                    writers[split] = ShardWriter(directory, options.container, split, shard_index, options.shard_size)
                    shard_counts[split] += 1
                writers[split].add_problem(problem, info.position, info.content_hash)
                if writers[split].is_full:
                    writers[split].commit_shard()
                    del writers[split]
        for writer in writers.values():
            writer.commit_shard()
    finally:
        for writer in writers.values():
            writer.close()


def _write_index(directory: Path, completed: list[ShardMetadata]) -> tuple[dict[str, FileRecord], list[str], str]:
    """Write the index columns in key order, and return their manifest entries, the group names and the fingerprint."""
    shards, files = [metadata.shard for metadata in completed], {}
    counts = [shard.problems for shard in shards]
    order = np.argsort(np.concatenate([metadata["keys"] for metadata in completed]), kind="stable")

    def load_column(column: str) -> NDArray[Any]:
        return np.concatenate([metadata[column] for metadata in completed])[order]

    def save_column(column: str, values: NDArray[Any]) -> None:
        name = get_column_path(column)
        with open_atomic(directory / name) as file:
            np.save(file, values)
        files[name] = FileRecord((directory / name).stat().st_size, compute_file_checksum(directory / name))

    save_column("keys", load_column("keys"))

    table = np.empty(len(order), RECORD_DTYPE)  # one column at a time bounds the memory for 1.42M problems
    table["shard"] = np.repeat(np.arange(len(shards)), counts)[order]
    for field in ("offset", "checksum", "blocks"):
        table[field] = load_column(field)
    save_column("records", table)

    table = np.empty(len(order), LABEL_DTYPE)
    table["split"] = np.repeat([SPLITS.index(shard.split) for shard in shards], counts)[order]
    table["target"] = load_column("target")
    groups = np.unique(np.concatenate([np.unique(metadata["group"]) for metadata in completed]))
    table["group"] = np.searchsorted(groups, load_column("group"))
    save_column("labels", table)

    rules = [metadata["rules"] for metadata in completed]
    width = max(bits.shape[1] for bits in rules)  # a shard without annotated problems has width 0
    save_column("rules", np.concatenate([np.pad(bits, ((0, 0), (0, width - bits.shape[1]))) for bits in rules])[order])

    digests = load_column("digests")
    save_column("digests", digests)
    return files, [group.decode() for group in groups], compute_fingerprint(digests)


def _write_manifest(directory: Path, options: PackOptions, name: str, skipped: list[dict[str, str]]) -> None:
    """Write the index and the container's metadata, then the manifest, which marks the pack as complete."""
    completed = list(iter_completed_shards(directory))
    index_files, groups, fingerprint = _write_index(directory, completed)
    shards, schema = [metadata.shard for metadata in completed], completed[0].schema
    splits = {split: sum(shard.problems for shard in shards if shard.split == split) for split in SPLITS}
    fields: dict[str, Any] = {
        "container": options.container,
        "family": schema.family,
        "name": name,
        "generator": schema.generator,
        "generator_seed": get_common_seed(metadata.generator_seed for metadata in completed),
        "panel_size": schema.panel_size,
        "shard_size": options.shard_size,
        "splits": {split: count for split, count in splits.items() if count},
        "groups": groups,
        "fingerprint": fingerprint,
    }
    files = {path: file for metadata in completed for path, file in metadata.files.items()} | index_files
    files |= write_files(directory, CONTAINERS[options.container].build_metadata_files(directory, fields))
    fields |= {"shards": shards, "files": files, "skipped": skipped}
    write_json(directory / MANIFEST, serialize_manifest(fields))
