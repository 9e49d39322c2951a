"""Train-test overlap. A problem was seen if its context, the eight panels of its matrix, is in a training set.

A run stores 4 bytes per training problem, so the check does not need the training pack.
"""

import zipfile
import zlib
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ncd.recipes.settings import RunSettings
from ncd.runs.lineage import find_parent
from ncd.runs.run import Run
from ncd.runtime.background import start_in_background
from pipeline import Pack, UserError
from pipeline.atomic_io import open_atomic
from pipeline.pack.format import NO_TARGET, decompress_blocks
from pipeline.pack.reader import Indices
from pipeline.pack.store import find_cached_store
from pipeline.problem import CONTEXT
from pipeline.remote.url import Url, parse_location
from pipeline.selection import Selection

Hashes = NDArray[np.uint64]

_EXTRA_PREFIX_BITS = 28  # gives a false positive rate of 2**-28 per problem
_READ_BATCH_SIZE = 64


def _get_prefixes(hashes: Hashes, set_size: int) -> Hashes:
    return hashes >> np.uint64(64 - _EXTRA_PREFIX_BITS - set_size.bit_length())


class TrainingSet(NamedTuple):
    """The sorted hash prefixes of the contexts of a run's training problems, whose panels have `panel_size`.

    If `panel_size` is 0, they are of `get_problem_hashes` instead, and prove only that a problem was seen.
    """

    prefixes: Hashes
    panel_size: int = 0

    @classmethod
    def from_hashes(cls, hashes: Hashes, panel_size: int = 0) -> "TrainingSet":
        return cls(np.sort(_get_prefixes(hashes, len(hashes))), panel_size)

    def match_hashes(self, hashes: Hashes) -> NDArray[np.bool_]:
        """Return a mask of the `hashes` that are in this set."""
        prefixes = _get_prefixes(hashes, len(self.prefixes))
        return np.searchsorted(self.prefixes, prefixes, "left") < np.searchsorted(self.prefixes, prefixes, "right")


_UNKNOWN_SET = TrainingSet(np.empty(0, np.uint64))


def get_training_selection(settings: RunSettings) -> Selection:
    """Return the selection of problems that `settings` trains on."""
    return Selection(settings.only, settings.without, settings.fraction, settings.seed)


def select_training_indices(pack: Pack, settings: RunSettings, *, labels: bool) -> Indices:
    """Return the indices in `pack` that `settings` trains on. With `labels`, exclude unlabeled problems."""
    indices = get_training_selection(settings).select_indices(pack, settings.split)
    if labels:
        indices = indices[pack.targets[indices] != NO_TARGET]
        if not len(indices):
            raise UserError(
                f"No problem in split {settings.split} of {pack.location} has a label. Use an unsupervised recipe."
            )
    return indices


def get_problem_hashes(pack: Pack, indices: Indices) -> Hashes:
    """Return the hashes of all 16 panels of the problems at `indices`, which the index of `pack` holds."""
    return np.asarray(pack.get_column("digests").view("<u8")[indices, 0])


def compute_context_hashes(pack: Pack, indices: Indices) -> Hashes:
    """Hash the decoded contexts of the problems of `pack` at `indices`. Compressed bytes depend on LZ4's version."""
    hashes = np.empty(len(indices), np.uint64)
    order = np.lexsort([pack.get_column("records")[field][indices] for field in ("offset", "shard")])
    for start in range(0, len(order), _READ_BATCH_SIZE):
        positions = order[start : start + _READ_BATCH_SIZE]
        records, block_sizes = pack.read_records(indices[positions])
        for position, record, sizes in zip(positions, records, block_sizes.tolist(), strict=True):
            hashes[position] = xxhash.xxh3_64_intdigest(decompress_blocks(record.data, sizes[:CONTEXT]))
    return hashes


def write_training_sets(run: Run, training_sets: Sequence[TrainingSet]) -> None:
    """Store `training_sets` in `run`, delta-encoded in byte planes so that the zero high bytes compress."""
    deltas = (np.diff(prefixes, prepend=np.uint64(0)).astype("<u8") for prefixes, _ in training_sets)
    planes = (delta.view(np.uint8).reshape(-1, 8).T.copy() for delta in deltas)
    with open_atomic(run.trained_on_path) as file:
        np.savez_compressed(file, *planes, panel_sizes=[panel_size for _, panel_size in training_sets])


def read_training_sets(run: Run) -> list[TrainingSet]:
    """Return the stored training sets of the `init` ancestors of `run`, and then of `run`."""
    if not run.trained_on_path.exists():
        return [_UNKNOWN_SET] * (2 if run.read_config().settings.init else 1)
    try:
        with np.load(run.trained_on_path) as archive:
            arrays = dict(archive)
        panel_sizes = arrays.pop("panel_sizes", [0] * len(arrays))
        return [
            TrainingSet(planes.T.copy().view("<u8").cumsum(), int(panel_size))
            for planes, panel_size in zip(arrays.values(), panel_sizes, strict=True)
        ]
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise UserError(f"{run.trained_on_path} is corrupt. Restore it from a backup, or delete it.") from None


def find_recorded_pack(path: str, fingerprint: str) -> Pack | None:
    """Open the pack at `path`. Return None if it is unavailable or no longer has `fingerprint`."""
    with suppress(UserError, OSError):
        location = parse_location(path)
        cached_store = find_cached_store(location, fingerprint) if isinstance(location, Url) else None
        pack = Pack(cached_store or location)
        if pack.manifest.fingerprint == fingerprint:
            return pack
    return None


def _complete_own_set(run: Run, stored: TrainingSet, pack: Pack) -> TrainingSet:
    """Hash the contexts that `run` trains on, from `pack` or the recorded pack. Return `stored` if neither has them."""
    config = run.read_config()
    data = config.data
    source = pack if pack.manifest.fingerprint == data.fingerprint else find_recorded_pack(data.path, data.fingerprint)
    if source is None:
        return stored
    with suppress(UserError, OSError):
        indices = select_training_indices(source, config.settings, labels=config.labels)
        selected = TrainingSet.from_hashes(get_problem_hashes(source, indices))
        if len(stored.prefixes) and not np.array_equal(stored.prefixes, selected.prefixes):
            return stored  # the selection depends on annotations, which the fingerprint omits
        if not all((source.path / name).exists() for name in source.list_files(indices)):
            return selected  # a count does not justify downloading a training split
        return TrainingSet.from_hashes(compute_context_hashes(source, indices), source.manifest.panel_size)
    return stored


def select_used_sets(run: Run, step: int, training_sets: list[TrainingSet]) -> list[TrainingSet]:
    """Return those of the `training_sets` of `run` that its weights at `step` depend on."""
    if step:
        return training_sets
    return [_UNKNOWN_SET] if run.read_config().starts_from_external_weights else training_sets[:-1]


def resolve_training_sets(run: Run, step: int, pack: Pack) -> list[TrainingSet]:
    """Return the training sets behind the weights of `run` at `step`.

    Missing context hashes are computed from the parent run and the training pack, which may be `pack`, if they exist.
    """
    *inherited, own = read_training_sets(run)
    if not all(panel_size for _, panel_size in inherited) and (parent := find_parent(run)):
        inherited = resolve_training_sets(parent.run, parent.step, pack)
    if step and not own.panel_size:
        own = _complete_own_set(run, own, pack)
    return select_used_sets(run, step, [*inherited, own])


def count_seen_problems(run: Run, step: int, pack: Pack, indices: Indices) -> int | None:
    """Count the problems of `pack` at `indices` that the weights of `run` at `step` have seen, or None if unknown."""
    training_sets, seen = resolve_training_sets(run, step, pack), np.zeros(len(indices), bool)
    comparable = [item for item in training_sets if item.panel_size == pack.manifest.panel_size]
    for training_set in training_sets:
        if not training_set.panel_size:
            seen |= training_set.match_hashes(get_problem_hashes(pack, indices))
    if comparable:
        pack.ensure_shards(indices)
        context_hashes = compute_context_hashes(pack, indices)
        for training_set in comparable:
            seen |= training_set.match_hashes(context_hashes)
    return int(seen.sum()) if len(comparable) == len(training_sets) or seen.all() else None


def start_seen_count(run: Run, step: int, pack: Pack, indices: Indices) -> Future[int | None]:
    """Call `count_seen_problems` on another thread, so that it overlaps with scoring."""
    pack.ensure_shards(indices)  # on this thread, which shows the progress and receives signals
    return start_in_background(lambda: count_seen_problems(run, step, pack, indices))
