"""The two shard containers: WebDataset tar files and Zarr v3 arrays. Both store the same record bytes."""

import tarfile
import warnings
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from pipeline.families import FAMILIES
from pipeline.pack.format import bits_to_rules, get_column_path, get_storage_order
from pipeline.problem import PANELS, SPLITS, Problem

Columns = dict[str, NDArray[Any]]

_EMPTY_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)  # mtime is 0, so shards are reproducible
_EMPTY_HEADER_CHECKSUM = int(_EMPTY_HEADER[148:154], 8) - sum(_EMPTY_HEADER[124:135])  # excludes the size field


def _round_up_to_block(size: int) -> int:
    return size + -size % tarfile.BLOCKSIZE


def _build_tar_member(name: bytes, content: bytes) -> list[bytes | bytearray]:
    """Return the header, `content` and padding. The header equals that of `TarInfo.tobuf`, which is 10x slower."""
    header, octal_size = bytearray(_EMPTY_HEADER), b"%011o" % len(content)
    header[: len(name)], header[124:135] = name, octal_size
    header[148:154] = b"%06o" % (_EMPTY_HEADER_CHECKSUM + sum(name) + sum(octal_size))
    return [header, content, bytes(-len(content) % tarfile.BLOCKSIZE)]


class WebDatasetContainer:
    record_offset = tarfile.BLOCKSIZE  # of the record within the result of `serialize_record`
    shard_path_template = "{split}-{index:06d}.tar"

    def serialize_record(self, problem: Problem, record: bytes, block_sizes: list[int], checksum: int) -> bytes:
        """Return tar members for `record` and for a JSON of `problem`'s labels, `block_sizes` and `checksum`."""
        metadata = {
            "split": problem.split,
            "target": problem.target,
            "group": problem.group,
            "rules": None if problem.rules is None else problem.rules.tolist(),
            "blocks": block_sizes,
            "checksum": f"{checksum:016x}",
        }
        text = msgspec.json.encode(metadata)
        json_member = _build_tar_member(f"{problem.key}.json".encode(), text.ljust(_round_up_to_block(len(text))))
        return b"".join(_build_tar_member(f"{problem.key}.panels".encode(), record) + json_member)

    def build_footer(self, path: str, columns: Columns, shard_size: int) -> tuple[bytes, dict[str, bytes]]:
        """Return the end-of-archive marker and, as a sidecar file of `path`, DALI's index of the shard's `columns`."""
        lines = [f"v1.2 {len(columns['keys'])}"]
        fields = (columns["keys"].astype(str), columns["offset"], columns["blocks"].sum(axis=1), columns["end"])
        for key, offset, size, end in zip(*(field.tolist() for field in fields), strict=True):
            json_offset = offset + _round_up_to_block(size) + tarfile.BLOCKSIZE  # spaces pad the JSON up to `end`
            lines.append(f"panels {offset} {size} {key}.panels json {json_offset} {end - json_offset} {key}.json")
        return bytes(2 * tarfile.BLOCKSIZE), {path.removesuffix(".tar") + ".idx": "\n".join([*lines, ""]).encode()}

    def build_metadata_files(self, directory: Path, fields: dict[str, Any]) -> dict[str, bytes]:
        return {}


class ZarrContainer:
    record_offset = 0
    shard_path_template = "{split}/panels/c.{index}.0.0.0"

    def serialize_record(self, problem: Problem, record: bytes, block_sizes: list[int], checksum: int) -> bytes:
        return record

    def build_footer(self, path: str, columns: Columns, shard_size: int) -> tuple[bytes, dict[str, bytes]]:
        """Return Zarr's chunk index of the shard's `columns`, padded to `shard_size` rows, and no sidecar files."""
        block_sizes = columns["blocks"].astype(np.uint64)
        index = np.full((shard_size, PANELS, 2), 2**64 - 1, "<u8")  # all bits set marks a missing chunk
        index[: len(block_sizes), :, 0] = columns["offset"][:, None] + block_sizes.cumsum(axis=1) - block_sizes
        index[: len(block_sizes), :, 1] = block_sizes
        return index.tobytes(), {}

    def build_metadata_files(self, directory: Path, fields: dict[str, Any]) -> dict[str, bytes]:
        """Return Zarr's metadata and label arrays by path, from the index in `directory` and the manifest `fields`."""
        import zarr  # slow to import, and only needed here
        from zarr.codecs import BytesCodec, ShardingCodec
        from zarr.codecs.numcodecs import LZ4

        paths = [directory / get_column_path(name) for name in ("keys", "records", "labels", "rules")]
        keys, records, labels, rules = (np.load(path, mmap_mode="r") for path in paths)
        order = get_storage_order(records)
        size, rule_columns = fields["panel_size"], FAMILIES[fields["family"]].rule_columns
        chunk_shape = (1, 1, size, size)
        files: dict[str, Any] = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # LZ4 and consolidated metadata are not in the v3 spec
            attributes = {"groups": fields["groups"], "rule_columns": rule_columns}
            root = zarr.create_group(zarr.storage.MemoryStore(files), attributes=attributes)
            codec = ShardingCodec(chunk_shape=chunk_shape, codecs=[BytesCodec(), LZ4()], index_codecs=[BytesCodec()])
            for split in fields["splits"]:
                rows = order[labels["split"][order] == SPLITS.index(split)]
                group = root.create_group(split)
                group.create_array(
                    "panels",
                    shape=(len(rows), PANELS, size, size),
                    dtype="uint8",
                    chunks=(fields["shard_size"], PANELS, size, size),
                    serializer=codec,
                    compressors=None,
                    chunk_key_encoding={"name": "default", "separator": "."},
                )
                arrays = {
                    "keys": keys[rows].astype(np.dtypes.StringDType()),
                    "targets": labels["target"][rows],
                    "groups": labels["group"][rows],
                }
                if rules.shape[1]:
                    arrays["rules"] = bits_to_rules(rules[rows], len(rule_columns))
                for name, data in arrays.items():
                    group.create_array(name, data=data, chunks=(min(len(data), 2**16), *data.shape[1:]))
            zarr.consolidate_metadata(root.store)
        return {name: content.to_bytes() for name, content in sorted(files.items())}


Container = WebDatasetContainer | ZarrContainer
CONTAINERS: dict[str, Container] = {"webdataset": WebDatasetContainer(), "zarr": ZarrContainer()}
