"""A reader for the Hugging Face copies of PGM and RAVEN: parquet files whose image columns contain PNGs."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from pipeline.errors import UserError
from pipeline.families import PGM, RAVEN
from pipeline.problem import Problem
from pipeline.remote.transfer import open_file
from pipeline.remote.url import Location
from pipeline.sources.decode import SourceDefaults, read_problem
from pipeline.sources.entries import SourceRecord
from pipeline.sources.filenames import SPLIT_ALIASES, parse_filename
from pipeline.sources.png import decode_panels

_REQUIRED_COLUMNS = ("panels", "choices", "id")
_ARRAY_COLUMNS = ("target", "relation_structure_encoded", "meta_matrix")


def _decode_row(row: dict[str, Any], name: str, defaults: SourceDefaults) -> Problem:
    cells = (row["panels"] or []) + (row["choices"] or [])
    images = [(cell.get("bytes") or b"") if isinstance(cell, dict) else b"" for cell in cells]
    arrays = {column: np.array(row[column]) for column in _ARRAY_COLUMNS if row.get(column) is not None}
    return read_problem({"image": decode_panels(images), **arrays}, name, defaults)


def _hash_row(row: dict[str, Any]) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(row))


def _build_name_template(path: Location, columns: list[str], split: str) -> str:
    """Return a row's original npz file name, with `{}` for its id, so that both formats give the same keys."""
    directories = [path.parent.name.lower(), path.parent.parent.name.lower()]
    split_suffix = f"_{split}" if split else ""
    if "relation_structure_encoded" in columns:
        regime = next((name for name in directories if name in PGM.groups), "neutral")
        return f"PGM_{regime}{split_suffix}_{{}}.npz"
    if configuration := next((name for name in directories if name in RAVEN.groups), None):
        return f"{configuration}/RAVEN_{{}}{split_suffix}.npz"
    raise UserError(f"{path} has no PGM rule column and is not in a RAVEN configuration directory. Move it into one.")


def iter_parquet_records(path: Location, name: str, size: int, defaults: SourceDefaults) -> Iterator[SourceRecord]:
    """Yield a record per row of `path`, decoded with `defaults`. `name` and `size` are from the source's listing."""
    try:
        with open_file(path) as stream:
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            columns = file.schema_arrow.names
            if missing := [column for column in _REQUIRED_COLUMNS if column not in columns]:
                raise UserError(f"{path} has no column {', '.join(missing)}. Pass a parquet copy of PGM or RAVEN.")
            first_word = re.split(r"[^a-z]", path.name.lower())[0]
            template = _build_name_template(path, columns, SPLIT_ALIASES.get(first_word) or parse_filename(name).split)
            weight = size // max(file.metadata.num_rows, 1)
            selected_columns = [column for column in (*_REQUIRED_COLUMNS, *_ARRAY_COLUMNS) if column in columns]
            for batch in file.iter_batches(64, columns=selected_columns, use_threads=False):
                for row in batch.to_pylist():
                    decode = partial(_decode_row, row, template.format(row["id"]), defaults)
                    yield SourceRecord(f"{name}, id {row['id']}", 0, weight, decode, partial(_hash_row, row))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is truncated, corrupt or not a parquet file ({error}). Download it again.") from None
