"""Crash-safe file I/O: atomic writes, exclusive locks and checksums."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from pipeline.errors import UserError

TEMPORARY_SUFFIX = ".tmp"
_MAX_SYMLINK_DEPTH = 40  # Linux's limit


def commit_file(file: BinaryIO, path: Path) -> None:
    """Sync the temporary `file` to disk, rename it to `path` and close it."""
    file.flush()
    os.fsync(file.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    os.replace(file.name, path)
    file.close()  # after the rename, because closing releases the lock
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)


def _iter_temporary_paths(directory: Path) -> Iterator[Path]:
    """Yield sequential names. Finding stale random names would require listing `directory`, which can be huge."""
    return (directory / f".ncd-{index}{TEMPORARY_SUFFIX}" for index in count())


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files that killed writers left under `directory`, which the caller must have locked."""
    for path in directory.rglob(f".*{TEMPORARY_SUFFIX}"):
        path.unlink()


def _is_linked(file: BinaryIO) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    return False


def _create_temporary_file(directory: Path) -> BinaryIO:
    """Create and lock a temporary file in `directory`, after removing unlocked ones, whose writers were killed."""
    for path in takewhile(os.path.lexists, _iter_temporary_paths(directory)):
        with suppress(OSError), path.open("r+b") as stale_file:
            fcntl.flock(stale_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_linked(stale_file):
                path.unlink()
    paths = _iter_temporary_paths(directory)
    while True:
        with suppress(FileExistsError):
            file = next(paths).open("xb")
            with suppress(OSError):  # on a file system without locks, the cleanup above removes nothing
                fcntl.flock(file, fcntl.LOCK_EX)
            if _is_linked(file):  # another writer may have removed it before it was locked
                return file
            file.close()


@contextmanager
def _open_replacement(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = _create_temporary_file(path.parent)
    try:
        with suppress(OSError):
            shutil.copymode(path, file.name)
        yield file
        if not _is_linked(file):  # possible on a network file system whose locks are local to each machine
            raise OSError(errno.ESTALE, f"Another process removed the temporary file {file.name}. Retry the write")
        commit_file(file, path)
    finally:
        if not file.closed and _is_linked(file):
            os.unlink(file.name)
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            file.close()


@contextmanager
def _open_spooled(target: Path | int) -> Iterator[BinaryIO]:
    """Yield a seekable file, and copy it to the pipe, device or descriptor `target` once it is complete."""
    with tempfile.TemporaryDirectory() as directory, Path(directory, "output").open("w+b") as file:
        yield file
        file.seek(0)
        sys.stdout.flush()
        with open(target, "wb", closefd=isinstance(target, Path)) as stream:
            shutil.copyfileobj(file, stream)


def iter_symlink_chain(path: Path) -> Iterator[Path]:
    """Yield `path`, then the target of each symlink in turn."""
    link = path
    for _ in range(_MAX_SYMLINK_DEPTH):
        yield link
        if not os.path.islink(link):
            return
        link = link.parent / link.readlink()
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))


def _resolve_symlinks(path: Path) -> Path | int:
    """Return the target of `path`, or the descriptor for a path like /dev/stdout: reopening it could truncate a log."""
    for link in iter_symlink_chain(path):
        if link.is_symlink() and link.parent.resolve() == Path("/proc/self/fd").resolve():
            return int(link.name)
    return link


def is_standard_output(path: Path) -> bool:
    """Return whether `path` refers to stdout, in which case a command must print its messages to stderr."""
    return _resolve_symlinks(path) == 1


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only on success. A symlink, pipe or device is written through, not replaced."""
    try:
        target = _resolve_symlinks(path)
        if isinstance(target, Path) and (target.is_file() or not target.exists()):
            writer = _open_replacement(target)
        else:
            writer = _open_spooled(target)
        with writer as file:
            yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def write_bytes(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` as JSON, atomically."""
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n")


@contextmanager
def lock_file(path: Path, error_message: str) -> Iterator[None]:
    """Hold an exclusive lock on `path`, or raise `UserError(error_message)` if another process holds it."""
    with path.open("ab") as file:
        try:  # a POSIX lock ends with the process, is not inherited by forked workers, and works on NFS
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(error_message) from None
            raise
        yield


def compute_stream_checksum(file: Any) -> str:
    """Return the hexadecimal XXH3-64 digest of the binary stream `file`."""
    return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def compute_file_checksum(path: Path) -> str:
    """Return the hexadecimal XXH3-64 digest of the file at `path`."""
    with path.open("rb") as file:
        return compute_stream_checksum(file)
