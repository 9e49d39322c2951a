"""Readers for tar and zip archives that extract nothing to disk."""

import bz2
import lzma
import re
import tarfile
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from isal import igzip
from isal.igzip_lib import IsalError

from pipeline.errors import InvalidProblemError, UserError
from pipeline.remote.transfer import open_file
from pipeline.remote.url import Location
from pipeline.sources.entries import FileEntry, FileFilter, get_loaded_bytes
from pipeline.sources.npz import MAX_BYTES, BytesLike, check_size, decompress_zip_member

HEAD_BYTES = 512  # enough to detect a format: one tar header
_ZIP_HEADER_BYTES = 1024  # allowance for a local header and its extra field, excluding the file name


@contextmanager
def _open_zstd(file: IO[bytes]) -> Iterator[Any]:
    from compression import zstd  # Python 3.14 or later; the other sources must stay readable on 3.12

    # `zstd --long=31` writes windows that exceed the default limit.
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
    try:
        with zstd.open(file, options=options) as stream:
            yield stream
    except zstd.ZstdError as error:
        raise tarfile.ReadError(str(error)) from None


ARCHIVE_SUFFIXES = (".zip", ".tar", ".bz2", ".gz", ".tgz", ".xz", ".txz", ".zst", ".tzst")
_TAR_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {  # keyed by a pattern for the first bytes
    rb".{257}ustar": lambda file: file,
    rb"BZh": bz2.open,
    rb"\x1f\x8b": igzip.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # pzstd starts with a skippable frame
}


def _find_tar_opener(head: bytes) -> Callable[[IO[bytes]], Any] | None:
    return next((opener for pattern, opener in _TAR_OPENERS.items() if re.match(pattern, head, re.DOTALL)), None)


def detect_archive_format(head: bytes) -> str:
    """Return ".tar" (with any compression) or ".zip" for a file that starts with `head`, or "" if it is neither."""
    return ".tar" if _find_tar_opener(head) else ".zip" if head.startswith(b"PK\3\4") else ""


def _decompress_tar(file: IO[bytes]) -> Any:
    opener = _find_tar_opener(file.read(HEAD_BYTES))
    file.seek(0)
    return opener(file) if opener else file


class _StrictTarInfo(tarfile.TarInfo):
    """Raises on a corrupt or missing header, which `tarfile` would silently treat as the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def _reject_link() -> BytesLike:
    raise InvalidProblemError("cannot follow a link in a tar stream. Recreate it with `tar -h --hard-dereference`")


def iter_tar_entries(path: Location, file_filter: FileFilter) -> Generator[FileEntry, None, None]:
    """Yield the members of the tar archive at `path` that `file_filter` accepts."""
    last_name, offset = "its start", 0
    try:
        with open_file(path) as file, _decompress_tar(file) as stream:
            archive = tarfile.TarFile(fileobj=stream, tarinfo=_StrictTarInfo)
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would retain all 1.42M headers of PGM
                if info.isdir() or not file_filter.accept_member(info.name):
                    continue
                load: Callable[[], BytesLike] = _reject_link
                if info.isfile():
                    content = archive.extractfile(info)
                    data = content.read() if content and info.size <= MAX_BYTES else b""
                    load = partial(get_loaded_bytes, data, info.size)
                yield FileEntry(info.name, info.size, file.tell() - offset, load)
                last_name, offset = info.name, file.tell()
            while trailer := stream.read(2**20):  # reading to the end also checks the compressed stream's CRC
                if trailer.strip(b"\0"):
                    raise tarfile.ReadError("unexpected data after the end-of-archive marker")
    except (tarfile.TarError, EOFError, IsalError, lzma.LZMAError, OSError) as error:  # type: ignore[misc]
        raise UserError(
            f"{path} is truncated, corrupt or not a tar archive after {last_name} ({error}). Download or copy it again."
        ) from None


def _read_raw_member(file: IO[bytes], info: zipfile.ZipInfo) -> bytes:
    """Return the local header and compressed data of member `info`, or no bytes if it exceeds the size limit."""
    if info.compress_size > MAX_BYTES:
        return b""
    file.seek(info.header_offset)
    return file.read(info.compress_size + len(info.filename.encode()) + _ZIP_HEADER_BYTES)


def _load_zip_member(source: Path | bytes, info: zipfile.ZipInfo) -> BytesLike:
    """Return the content of member `info`. `source` is the archive's path or the member's raw bytes."""
    check_size(max(info.file_size, info.compress_size))
    if info.flag_bits & 1:
        raise UserError("the zip member is encrypted. Create the archive again without a password.")
    if isinstance(source, Path):
        with source.open("rb", buffering=0) as file:
            source = _read_raw_member(file, info)
    return decompress_zip_member(info, source)


def _list_zip_members(path: Location, file: IO[bytes], file_filter: FileFilter) -> list[tuple[str, zipfile.ZipInfo]]:
    try:
        infos = zipfile.ZipFile(file).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise UserError(f"{path} is truncated, corrupt or not a zip archive ({error}). Download it again.") from None
    members = ((info.filename.replace("\\", "/"), info) for info in infos)  # older Windows tools write backslashes
    return [(name, info) for name, info in members if not name.endswith("/") and file_filter.accept_member(name)]


def count_zip_entries(path: Location, file_filter: FileFilter) -> int:
    """Count the members of the zip archive at `path` that `file_filter` accepts."""
    with open_file(path) as file:
        return len(_list_zip_members(path, file, file_filter))


def iter_zip_entries(path: Location, file_filter: FileFilter) -> Generator[FileEntry, None, None]:
    """Yield the members of the zip archive at `path` that `file_filter` accepts."""
    with open_file(path) as file:
        for name, info in _list_zip_members(path, file, file_filter):
            source = path if isinstance(path, Path) else _read_raw_member(file, info)  # workers read only local files
            yield FileEntry(name, info.file_size, info.compress_size, partial(_load_zip_member, source, info))
