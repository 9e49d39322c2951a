"""Word2Vec, GloVe and Numberbatch files. Opening one indexes its words; a vector is parsed when it is looked up."""

import bz2
import codecs
import lzma
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from click import ClickException
from isal import igzip
from isal.igzip_lib import IsalError
from numpy.typing import NDArray

_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {".gz": igzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BINARY_DTYPE = np.dtype("<f4")


def _map_file(path: Path) -> mmap.mmap:
    """Map the file's content. A compressed file is decompressed to a temporary file, since it can exceed memory."""
    if (open_compressed := _DECOMPRESSORS.get(path.suffix.lower())) is None:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with open_compressed(path) as stream, tempfile.TemporaryFile() as temporary:
        shutil.copyfileobj(stream, temporary, 2**20)
        temporary.flush()
        return mmap.mmap(temporary.fileno(), 0, access=mmap.ACCESS_READ)


def _scan_binary(data: mmap.mmap, dimension: int) -> Iterator[tuple[bytes, int]]:
    """Yield each record's word and the offset of its vector. A newline between records is optional."""
    offset, vector_bytes = data.tell(), dimension * _BINARY_DTYPE.itemsize
    while (space := data.find(b" ", offset)) >= 0:
        yield data[offset:space].lstrip(b"\r\n"), space + 1
        offset = space + 1 + vector_bytes
    if offset > len(data) or data[offset:].strip():
        raise ValueError("the last vector is incomplete")


def _scan_text(data: mmap.mmap, dimension: int) -> Iterator[tuple[bytes, int]]:
    """Yield each line's word and the offset of its vector."""
    offset = data.tell()
    for line in iter(data.readline, b""):
        if record := line.rstrip():
            space_count = record.count(b" ")
            if space_count < dimension:
                raise ValueError(f"the line at byte {offset:,} has {space_count} values instead of {dimension}")
            # Some words of GloVe 840B contain spaces.
            word = record[: record.index(b" ")] if space_count == dimension else record.rsplit(b" ", dimension)[0]
            yield word, offset + len(word) + 1
            if not line.endswith(b"\n"):
                raise ValueError("the last line does not end with a newline")
        offset += len(line)


class VectorFile:
    """The vectors in `path`: binary if its name has the suffix .bin, and otherwise text with an optional header."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_binary = path, ".bin" in map(str.lower, path.suffixes)
        self._offsets: dict[bytes, int] = {}
        with self._translate_errors():
            self._data = _map_file(path)
            expected_count, self.dimension = self._read_header()
            count = 0
            for word, offset in (_scan_binary if self._is_binary else _scan_text)(self._data, self.dimension):
                self._offsets.setdefault(word, offset)  # of duplicate words, the first is the most frequent
                count += 1
            if not count:
                raise ValueError("the file has no vectors")
            if expected_count not in (None, count):
                raise ValueError(f"the header declares {expected_count:,} vectors, but the file has {count:,}")
            self._parse_vector(next(iter(self._offsets.values())))  # rejects text that is not numeric

    def find_vector(self, word: str) -> NDArray[np.float32] | None:
        """Return the vector of `word`, [dimension], or None if the file does not have it."""
        if (offset := self._offsets.get(word.encode(errors="surrogateescape"))) is None:
            return None
        with self._translate_errors():
            return self._parse_vector(offset)

    def _read_header(self) -> tuple[int | None, int]:
        """Return (declared vector count, dimension), and seek to the first record."""
        start = len(codecs.BOM_UTF8) if self._data[:3] == codecs.BOM_UTF8 else 0
        self._data.seek(start)
        fields = self._data.readline().split()
        if len(fields) == 2 and all(map(bytes.isdigit, fields)) and int(fields[1]):
            return int(fields[0]), int(fields[1])
        if self._is_binary or len(fields) < 2:
            raise ValueError("the first line is neither a header nor a word with a vector")
        self._data.seek(start)
        return None, len(fields) - 1

    def _parse_vector(self, offset: int) -> NDArray[np.float32]:
        if self._is_binary:
            vector = np.frombuffer(self._data, _BINARY_DTYPE, self.dimension, offset).astype(np.float32)
        else:
            vector = np.array(self._data[offset : self._data.find(b"\n", offset)].split(), np.float32)
        if len(vector) != self.dimension or not np.isfinite(vector).all():
            raise ValueError(f"the vector at byte {offset:,} is not {self.dimension} finite numbers")
        return vector

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, EOFError, OSError, IsalError, lzma.LZMAError) as error:  # type: ignore[misc]
            if isinstance(error, OSError) and error.errno:  # decompressors raise OSError without an errno
                raise ClickException(
                    f"Cannot read {self._path}: {error.strerror}. Check its permissions, and for a compressed file "
                    f"that TMPDIR ({tempfile.gettempdir()}) has free space for its content."
                ) from None
            raise ClickException(
                f"{self._path} is truncated, or is not a Word2Vec, GloVe or Numberbatch file ({error}). "
                "Extract it if it is a zip archive, or download it again."
            ) from None
