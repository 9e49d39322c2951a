"""An npz reader that is several times faster than `np.load`, limits array sizes and never unpickles."""

import io
import math
import struct
import zipfile
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import deflate
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pipeline.errors import InvalidProblemError

MAX_BYTES = 16 * 2**20  # applies to a file and to each decompressed array; PGM's image is 3.3 MB
_LOCAL_HEADER_BYTES = 30  # a zip local header, up to the file name

BytesLike = bytes | bytearray | memoryview


def check_size(size: int, subject: str = "the file") -> None:
    """Raise `InvalidProblemError` if `size` exceeds `MAX_BYTES`. `subject` names the data in the message."""
    if size > MAX_BYTES:
        raise InvalidProblemError(f"{subject} declares {size:,} bytes, but the limit for a problem is {MAX_BYTES:,}")


def decompress_zip_member(info: zipfile.ZipInfo, data: BytesLike, subject: str = "the file") -> BytesLike:
    """Return the content of member `info`. `data` starts at its local header, and `subject` names it in errors."""
    check_size(info.file_size, subject)
    try:
        start = _LOCAL_HEADER_BYTES + sum(struct.unpack_from("<HH", data, 26))  # name and extra field lengths
        content: BytesLike = memoryview(data)[start : start + info.compress_size]
        if info.compress_type == zipfile.ZIP_DEFLATED:
            content = deflate.deflate_decompress(content, info.file_size)
        elif info.compress_type != zipfile.ZIP_STORED:
            raise InvalidProblemError(f"{subject} uses zip method {info.compress_type}, expected stored or deflated")
    except (struct.error, ValueError, deflate.DeflateError):
        raise InvalidProblemError(f"{subject} is corrupt: cannot decompress it to {info.file_size:,} bytes") from None
    if deflate.crc32(content) != info.CRC:
        raise InvalidProblemError(f"{subject} is corrupt: its CRC-32 does not match the stored {info.CRC:08x}")
    return content


@lru_cache(maxsize=256)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(header)
    major_version, _ = npy.read_magic(stream)
    return npy.read_array_header_1_0(stream) if major_version == 1 else npy.read_array_header_2_0(stream)


class NpzReader(Mapping[str, NDArray[Any]]):
    """The arrays of the npz file whose bytes are `data`, by name. Each array is decoded on access."""

    def __init__(self, data: BytesLike) -> None:
        self._data = memoryview(data)
        try:
            members = zipfile.ZipFile(io.BytesIO(data)).infolist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            raise InvalidProblemError(f"the file ({len(data):,} bytes) is truncated or not an npz file") from None
        for info in members:  # no CRC covers a name, and a corrupt "target" would be read as an unlabeled problem
            name, start = info.filename.encode(), info.header_offset + _LOCAL_HEADER_BYTES
            if self._data[start : start + len(name)] != name:
                raise InvalidProblemError(f"the zip directory is corrupt: {name[:40]!r} differs from its local header")
        self._members = {info.filename.removesuffix(".npy"): info for info in members}
        end_record, count = self._data[-22:], len(members)
        if end_record[:4] == b"PK\x05\x06" and int.from_bytes(end_record[10:12], "little") not in (count, 0xFFFF):
            raise InvalidProblemError(f"the zip directory is corrupt: its {count} arrays contradict its end record")

    def __getitem__(self, name: str) -> NDArray[Any]:
        info = self._members[name]
        content = decompress_zip_member(info, self._data[info.header_offset :], f"array '{name}'")
        try:
            length_format = "<H" if content[6] == 1 else "<I"
            start = 8 + struct.calcsize(length_format) + struct.unpack_from(length_format, content, 8)[0]
            shape, fortran, dtype = _parse_header(bytes(content[:start]))
            if dtype.hasobject:
                raise InvalidProblemError(f"array '{name}' is pickled (dtype {dtype}), and unpickling is not supported")
            return np.frombuffer(content, dtype, math.prod(shape), start).reshape(shape, order="F" if fortran else "C")
        except (IndexError, ValueError, OverflowError, struct.error):
            raise InvalidProblemError(f"array '{name}' is not valid npy data") from None

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)
