"""The pack format: file names, index dtypes, the manifest, and record encoding. See docs/format.md."""

import json
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import lz4.block
import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline.errors import UserError
from pipeline.families import FAMILIES, GENERATORS, format_generated_title, get_v1_generator_name
from pipeline.problem import PANELS, Pixels, Problem

FORMAT = "ncd-pack"
VERSION = 2
MANIFEST = "manifest.json"
UNFINISHED = ".unfinished"  # the writer's working directory, removed after the manifest is written
PLAN = f"{UNFINISHED}/plan.json"  # the sources and options that a resumed command must match
LENGTH_BYTES = 4  # the prefix of each LZ4 block: the panel's decoded size, as numcodecs writes it
NO_TARGET = -1
CORRUPTION_HINT = "Copy or pack the data again; `ncd verify` lists all corrupt files."
_COLUMN_BITS = 1 << np.arange(16)
_SAFE_PATH = re.compile(r"\w[\w.-]{0,99}(/\w[\w.-]{0,99}){0,9}", re.ASCII)  # no component is empty or starts with "."

# index/<column>.npy has one row per problem, in key order.
COLUMNS = ("keys", "records", "labels", "rules", "digests")
RECORD_DTYPE = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("checksum", "<u8"), ("blocks", "<u4", PANELS)])
LABEL_DTYPE = np.dtype([("split", "u1"), ("target", "i1"), ("group", "<u2")])


def get_column_path(column: str) -> str:
    """Return the path of the index file for `column`, relative to the pack."""
    return f"index/{column}.npy"


def get_storage_order(records: NDArray[Any]) -> NDArray[np.intp]:
    """Return the row indices that sort the `records` column by shard, then by offset."""
    return np.lexsort((records["offset"], records["shard"]))


class Shard(NamedTuple):
    path: str
    split: str
    problems: int


class FileRecord(NamedTuple):
    size: int
    checksum: str

    def find_mismatch(self, size: int | None, checksum: str | None = None) -> str:
        """Describe how a file's `size` (None if it is missing) or `checksum` differs from this record, or return ""."""
        if size is None:
            return "is missing"
        if size != self.size:
            return f"has {size:,} bytes instead of {self.size:,}"
        return "" if checksum in (None, self.checksum) else "does not match its checksum"


@dataclass(frozen=True)
class Manifest:
    container: str  # "webdataset" or "zarr"
    family: str
    name: str  # the dataset's display name, such as "I-RAVEN"
    generator: str  # a key of GENERATORS; empty for published data
    generator_seed: int | None  # None unless one known seed generated every problem
    panel_size: int
    shard_size: int
    splits: dict[str, int]
    groups: list[str]
    fingerprint: str
    shards: list[Shard]
    files: dict[str, FileRecord]  # every file of the pack except the manifest
    skipped: list[dict[str, str]]  # "file" and "reason"
    checksum: str  # of the stored fields, before migration

    def __post_init__(self) -> None:
        if self.family not in FAMILIES or self.generator not in ("", *GENERATORS):
            raise ValueError(f"Unknown family={self.family!r} or generator={self.generator!r}. Upgrade ncd-rpm.")
        if missing := {*map(get_column_path, COLUMNS), *(shard.path for shard in self.shards)} - self.files.keys():
            raise ValueError(f"`files` must list every shard and index column, but omits {sorted(missing)}.")
        if invalid := [name for name, file in self.files.items() if file.size < 0]:
            raise ValueError(f"Sizes in `files` must be at least 0, but are negative for {invalid}.")

    @property
    def generated(self) -> bool:
        return bool(self.generator)

    @property
    def regime(self) -> str:
        """The pack's regime, or "" if its family has no regimes."""
        return "" if FAMILIES[self.family].mixes_groups else self.groups[0]

    @property
    def title(self) -> str:
        """The dataset's name in results and reports."""
        if self.generated:
            return format_generated_title(self.generator, self.regime, self.generator_seed)
        family = FAMILIES[self.family]
        return self.name or f"{family.title} {'family' if family.mixes_groups else self.regime}".strip()

    @property
    def dataset_info(self) -> dict[str, Any]:
        """The fields that identify the dataset in runs and results."""
        names = ("family", "regime", "generated", "generator", "generator_seed", "fingerprint")
        return {"dataset": self.title} | {name: getattr(self, name) for name in names}


def _compute_manifest_checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def serialize_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the content of manifest.json, given all `fields` of a `Manifest` except the checksum."""
    return {"format": FORMAT, "version": VERSION, **fields, "checksum": _compute_manifest_checksum(fields)}


def _migrate_fields(fields: dict[str, Any], version: int) -> None:
    """Migrate `fields` in place from `version` to `VERSION`, one version at a time."""
    if version < 2:
        fields |= {"generator": get_v1_generator_name(fields.pop("generated")), "generator_seed": None}


def parse_manifest(content: bytes, location: str | Path) -> Manifest:
    """Parse and validate manifest `content` of this or any earlier version. Errors name the pack's `location`."""
    path = f"{location}/{MANIFEST}"
    try:
        fields = json.loads(content)
        if (format_name := fields.pop("format")) != FORMAT:
            raise ValueError(f"`format` is {format_name!r}, but must be {FORMAT!r}.")
        if (version := fields.pop("version")) > VERSION:
            raise UserError(f"{path} has version {version}, but this release reads up to {VERSION}. Upgrade ncd-rpm.")
        if (checksum := fields.pop("checksum")) != _compute_manifest_checksum(fields):
            raise ValueError(f"The fields of {path} do not match `checksum` {checksum!r}. {CORRUPTION_HINT}")
        _migrate_fields(fields, version)
        for name in (*fields["files"], *(shard[0] for shard in fields["shards"])):
            if name == MANIFEST or not _SAFE_PATH.fullmatch(name):
                raise UserError(
                    f"{path} lists the path {name!r}, which is invalid and could resolve outside the pack. "
                    "Get the pack from a trusted source."
                )
        return msgspec.convert({**fields, "checksum": checksum}, Manifest)
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, msgspec.ValidationError):
        raise UserError(f"{path} is corrupt or is not a pack manifest. Copy or pack the data again.") from None


def create_unfinished_error(location: object) -> UserError:
    """Return the error for a pack at `location` whose writing or upload was interrupted."""
    return UserError(f"{location} is an unfinished pack. Rerun the command that created it to complete it.")


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest of the pack in `directory`."""
    if (directory / MANIFEST).is_file():
        return parse_manifest((directory / MANIFEST).read_bytes(), directory)
    if (directory / UNFINISHED).exists():
        raise create_unfinished_error(directory)
    reason = f"is not a pack: it has no {MANIFEST}" if directory.exists() else "does not exist"
    raise UserError(f"{directory} {reason}. Create a pack with `ncd pack` or `ncd generate`.")


def compress_panels(panels: Pixels) -> list[bytes]:
    """Compress `panels` `[16, S, S]` into one length-prefixed LZ4 block per panel."""
    return [lz4.block.compress(panel) for panel in panels]


def decompress_blocks(record: bytes | memoryview, block_sizes: list[int]) -> bytes:
    """Return the concatenated pixels of the leading blocks of `record`, which have `block_sizes`."""
    record, offsets = memoryview(record), accumulate(block_sizes, initial=0)
    return b"".join([lz4.block.decompress(record[start:end]) for start, end in pairwise(offsets)])


def decompress_record(record: bytes | memoryview, block_sizes: list[int], panel_size: int) -> Pixels:
    """Split `record` by `block_sizes` and decompress it into a read-only `[16, panel_size, panel_size]` array."""
    return np.frombuffer(decompress_blocks(record, block_sizes), np.uint8).reshape(PANELS, panel_size, panel_size)


compute_record_checksum = xxhash.xxh3_64_intdigest


def compute_digest(problem: Problem) -> bytes:
    """Return two 16-byte hashes of `problem`: of its pixels, and of its key, split, target and pixel hash."""
    pixel_hash = xxhash.xxh3_128_digest(problem.panels.data)
    target = NO_TARGET if problem.target is None else problem.target
    return pixel_hash + xxhash.xxh3_128_digest(f"{problem.key}\n{problem.split}\n{target}\n".encode() + pixel_hash)


def compute_fingerprint(digests: NDArray[np.uint8]) -> str:
    """Return a pack's fingerprint from its `digests` `[N, 32]`, in key order."""
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(digests[:, 16:]).data)


def rules_to_bits(rules: NDArray[np.uint8]) -> list[int]:
    """Convert each row of the `rules` matrix to a bit mask whose bit i is column i."""
    return list(rules.dot(_COLUMN_BITS[: rules.shape[1]]).tolist())


def bits_to_rules(bits: NDArray[np.uint16], column_count: int) -> NDArray[np.uint8]:
    """Convert the masks `bits` `[..., R]` to rule matrices `[..., R, column_count]`."""
    return (bits[..., None] >> np.arange(column_count, dtype=np.uint16) & 1).astype(np.uint8)
