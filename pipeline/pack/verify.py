"""Summary statistics of a pack (`ncd inspect`) and its integrity check (`ncd verify`)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from pipeline.console import create_progress_bar
from pipeline.pack.format import (
    NO_TARGET,
    compute_fingerprint,
    compute_record_checksum,
    get_column_path,
    get_storage_order,
)
from pipeline.pack.reader import Indices, Pack
from pipeline.problem import CANDIDATES, SPLITS
from pipeline.remote.transfer import find_file_error, get_file_size, open_file

_MAX_EXAMPLES = 10


def _find_cross_split_duplicates(pack: Pack) -> tuple[int, list[list[str]]]:
    """Return the number of distinct problems whose pixels occur in several splits, and the keys of some examples."""
    hashes = pack.get_column("digests").view("<u8")[:, 0]
    sorted_hashes = np.sort(hashes)
    repeated_hashes = np.unique(sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]])
    rows = np.flatnonzero(np.isin(hashes, repeated_hashes))
    hash_ids = np.searchsorted(repeated_hashes, hashes[rows])
    is_in_split = np.zeros((len(repeated_hashes), len(SPLITS)), bool)
    is_in_split[hash_ids, pack.get_column("labels")["split"][rows]] = True
    duplicates = np.flatnonzero(is_in_split.sum(axis=1) > 1)
    return len(duplicates), [[pack.get_key(row) for row in rows[hash_ids == i][:3]] for i in duplicates[:_MAX_EXAMPLES]]


def summarize_pack(pack: Pack) -> dict[str, Any]:
    """Return the JSON-serializable statistics of `pack`, computed from its manifest and index."""
    manifest, labels = pack.manifest, pack.get_column("labels")
    bins = labels["group"].astype(np.intp) * len(SPLITS) + labels["split"]
    counts = np.bincount(bins, minlength=len(manifest.groups) * len(SPLITS)).reshape(-1, len(SPLITS)).tolist()
    groups = {name: dict(zip(SPLITS, row, strict=True)) for name, row in zip(manifest.groups, counts, strict=True)}
    target_counts = np.bincount(labels["target"] - NO_TARGET, minlength=CANDIDATES + 1).tolist()
    duplicate_count, duplicate_examples = _find_cross_split_duplicates(pack)
    return {
        **manifest.dataset_info,
        "format": manifest.container,
        "problems": len(pack),
        "splits": manifest.splits,
        "groups": {name: groups[name] for name in (*pack.family.groups, *groups) if name in groups},
        "official_per_group": pack.family.official_counts,
        "panel_size": manifest.panel_size,
        "shards": len(manifest.shards),
        "bytes": sum(file.size for file in manifest.files.values()),
        "targets": target_counts[1:],
        "unlabelled": target_counts[0],
        "in_two_splits": duplicate_count,
        "in_two_splits_examples": duplicate_examples,
        "skipped": manifest.skipped,
    }


def _find_shard_errors(pack: Pack, name: str, rows: Indices) -> Iterator[str]:
    """Verify the checksums of the shard file `name` and of its records, at the index `rows`, in one pass."""
    records, file_hash, position = pack.get_column("records")[rows], xxhash.xxh3_64(), 0
    columns = (rows, records["offset"], records["blocks"].sum(axis=1), records["checksum"])
    with open_file(pack.location / name, has_checksum=True) as file:
        for row, offset, size, checksum in zip(*(column.tolist() for column in columns), strict=True):
            data = memoryview(file.read(offset + size - position))
            file_hash.update(data)
            if compute_record_checksum(data[offset - position :]) != checksum:
                yield f"{name}: problem {pack.get_key(row)} does not match its checksum"
            position = offset + size
        file_hash.update(file.read())
    if file_hash.hexdigest() != pack.manifest.files[name].checksum:
        yield f"{name} does not match its checksum"


def find_pack_errors(pack: Pack) -> Iterator[str]:
    """Yield a message for each corrupt file or record of `pack`. Remote files are read from the server."""
    manifest, digests_path = pack.manifest, get_column_path("digests")

    def find_error(name: str, *, verify_checksum: bool) -> str:
        return find_file_error(pack.location / name, manifest.files[name], verify_checksum=verify_checksum)

    shards = {shard.path: index for index, shard in enumerate(manifest.shards)}
    errors = {name: error for name in manifest.files if (error := find_error(name, verify_checksum=name not in shards))}
    yield from (f"{name} {error}" for name, error in errors.items())
    if digests_path not in errors and compute_fingerprint(pack.get_column("digests")) != manifest.fingerprint:
        yield f"{digests_path} does not match the manifest's fingerprint {manifest.fingerprint}"
    if has_valid_index := errors.keys().isdisjoint(map(get_column_path, ("records", "keys"))):
        shard_ends = np.cumsum([shard.problems for shard in manifest.shards])
        shard_rows = np.split(get_storage_order(pack.get_column("records")), shard_ends)
    with create_progress_bar("Verifying", sum(manifest.files[name].size for name in shards)) as bar:
        for name, index in shards.items():
            if has_valid_index and get_file_size(pack.location / name) is not None:
                yield from _find_shard_errors(pack, name, shard_rows[index])
            elif name not in errors and (error := find_error(name, verify_checksum=True)):
                yield f"{name} {error}"
            bar.update(manifest.files[name].size)
