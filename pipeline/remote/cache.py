"""The local cache of remote packs, and the parallel, resumable and verified downloads that fill it."""

import fcntl
import os
import re
import shutil
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import BinaryIO, NamedTuple, Self

import xxhash

from pipeline.atomic_io import write_bytes
from pipeline.console import create_progress_bar, format_bytes
from pipeline.errors import UserError
from pipeline.pack.format import MANIFEST, FileRecord
from pipeline.remote.errors import RemoteFileNotFoundError
from pipeline.remote.filesystems import get_retry_timeout
from pipeline.remote.transfer import find_file_error, iter_chunks, map_in_threads
from pipeline.remote.url import Url, parse_local_path

_ENTRY_NAME_PATTERN = re.compile(r"(pack|upload)-[0-9a-f]{32}")  # other directories are never listed or removed
_MIN_PROGRESS_BAR_BYTES = 2**16
_LOCK_POLL_SECONDS = 0.05
_MAX_FETCH_ATTEMPTS = 3  # an attempt fails if files are deleted from the cache while it runs


class IntegrityError(UserError):
    """A remote file does not match its manifest record. The caller appends the fix to the message."""


def get_cache_directory() -> Path:
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ncd")
    return parse_local_path(os.environ.get("NCD_CACHE") or default_directory).expanduser().absolute()


@contextmanager
def translate_cache_errors() -> Iterator[None]:
    """Convert an `OSError` to a `UserError` that names the cache directory."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache directory {get_cache_directory()}: {error.strerror}. Fix the error or set "
            "NCD_CACHE to another directory, then rerun the command to resume."
        ) from None


def _get_local_size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # no prior existence check, since a finishing download can rename the file at any time
        return None


def _try_lock(file: BinaryIO, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _wait_for_lock(file: BinaryIO, mode: int, cancel_event: Event) -> None:
    """Lock `file` in `mode`. Its holder updates its mtime as a heartbeat; without one, fail after the retry timeout."""
    heartbeat, idle_seconds = None, 0.0  # counts polls, so the time for which this process is suspended is excluded
    while not _try_lock(file, mode):
        previous_heartbeat, heartbeat = heartbeat, os.fstat(file.fileno()).st_mtime_ns
        idle_seconds = idle_seconds + _LOCK_POLL_SECONDS if heartbeat == previous_heartbeat else 0.0
        if idle_seconds > get_retry_timeout():
            raise UserError(
                f"Another process holds the lock {file.name} and has been inactive for {get_retry_timeout():g} s "
                "(NCD_TIMEOUT). It is probably suspended: resume or end it, or set NCD_CACHE to another directory."
            )
        if cancel_event.wait(_LOCK_POLL_SECONDS):
            raise CancelledError


class CacheEntry(NamedTuple):
    """One cached pack. `directory` holds only the pack's files; URLs and locks are in a hidden sibling directory."""

    directory: Path

    @classmethod
    def from_manifest(cls, manifest: bytes) -> Self:
        """Return the entry keyed by the hash of `manifest`. A replaced pack gets a new entry, and mirrors share one."""
        return cls(get_cache_directory() / f"pack-{xxhash.xxh3_128_hexdigest(manifest)}")

    @classmethod
    def from_upload_url(cls, url: Url) -> Self:
        """Return the entry in which a pack is built before it is uploaded to `url`."""
        return cls(get_cache_directory() / f"upload-{xxhash.xxh3_128_hexdigest(os.fsencode(str(url)))}")

    @property
    def metadata_directory(self) -> Path:
        return self.directory.with_name(f".{self.directory.name}")

    @property
    def partial_directory(self) -> Path:
        return self.metadata_directory / "partial"  # incomplete or unverified downloads, and their lock files

    @property
    def lock_path(self) -> Path:
        return self.metadata_directory / "lock"  # never removed, so all processes lock the same inode

    @property
    def is_fetched_pack(self) -> bool:
        is_pack_entry = self.directory.name.startswith("pack-") and self.metadata_directory.is_dir()
        return is_pack_entry and (self.directory / MANIFEST).is_file()

    @property
    def urls(self) -> list[str]:
        return sorted(os.fsdecode(path.read_bytes()) for path in self.metadata_directory.glob("url-*"))

    @property
    def size(self) -> int:
        paths = (*self.directory.rglob("*"), *self.partial_directory.rglob("*"))
        return sum(_get_local_size(path) or 0 for path in paths if path.is_file())

    @property
    def is_in_use(self) -> bool:
        with self._open_lock_file() as lock_file:
            return not _try_lock(lock_file)

    def _open_lock_file(self) -> BinaryIO:
        with suppress(OSError):
            self.metadata_directory.mkdir(parents=True, exist_ok=True)
            return self.lock_path.open("a+b")
        return self.lock_path.open("rb")  # the cache is read-only, or belongs to another user

    def acquire(self, url: Url | None = None) -> ExitStack:
        """Take a shared lock that prevents `clear` until the result is closed, and record `url` without secrets.

        Either is skipped if the cache is not writable. That is an error only once a file must be written.
        """
        with ExitStack() as stack:
            with suppress(OSError):
                _wait_for_lock(stack.enter_context(self._open_lock_file()), fcntl.LOCK_SH, Event())
                if url is not None and str(url) not in self.urls:
                    encoded_url = os.fsencode(str(url))
                    write_bytes(self.metadata_directory / f"url-{xxhash.xxh3_64_hexdigest(encoded_url)}", encoded_url)
            return stack.pop_all()

    def clear(self) -> bool:
        """Remove the entry and return True. If a process is using it, remove nothing and return False."""
        with self._open_lock_file() as lock_file:
            if not _try_lock(lock_file):
                return False
            for directory in (self.directory, self.partial_directory):
                if directory.exists():
                    shutil.rmtree(directory)
            for path in self.metadata_directory.glob("url-*"):
                path.unlink()
            return True


def list_cache_entries() -> list[CacheEntry]:
    entries = (CacheEntry(path.with_name(path.name[1:])) for path in sorted(get_cache_directory().glob(".*-*")))
    return [entry for entry in entries if _ENTRY_NAME_PATTERN.fullmatch(entry.directory.name) and entry.urls]


class Fetcher:
    """Downloads the pack at `url`, once per machine. `files` has the records of its manifest, `manifest_bytes`."""

    def __init__(self, url: Url, manifest_bytes: bytes, files: Mapping[str, FileRecord]) -> None:
        self._url, self._manifest_bytes, self._files = url, manifest_bytes, files
        self._entry = CacheEntry.from_manifest(manifest_bytes)
        self.directory = self._entry.directory
        self._download_lock_paths: set[Path] = set()  # those that this process holds
        self._entry_locks = self._entry.acquire(url)
        weakref.finalize(self, self._entry_locks.close)
        with translate_cache_errors():
            self._ensure_entry()

    def _ensure_entry(self) -> None:
        """Create the entry, or restore it after it was deleted while in use."""
        if not self._entry.lock_path.exists():
            self._entry_locks.enter_context(self._entry.acquire(self._url))
        path = self.directory / MANIFEST
        if not path.is_file() or path.read_bytes() != self._manifest_bytes:
            write_bytes(path, self._manifest_bytes)

    def _is_cached(self, name: str) -> bool:
        """Compare only the size: a file is renamed into the entry only after its checksum has been verified."""
        return _get_local_size(self.directory / name) == self._files[name].size

    def _count_missing_bytes(self, name: str) -> int:
        if self._is_cached(name):
            return 0
        return max(self._files[name].size - (_get_local_size(self._entry.partial_directory / name) or 0), 0)

    def check_free_space(self, names: list[str]) -> None:
        """Raise `UserError` if the missing bytes of the files `names` do not fit on the cache's disk."""
        self._ensure_entry()
        free_bytes = shutil.disk_usage(self.directory).free  # first: another process may be fetching `names`
        if (required_bytes := sum(map(self._count_missing_bytes, names))) > free_bytes:
            raise UserError(
                f"Fetching {self._url} requires {format_bytes(required_bytes)}, but {get_cache_directory()} has only "
                f"{format_bytes(free_bytes)} free. Set NCD_CACHE to a larger disk, or run `ncd cache clear`."
            )

    @contextmanager
    def _lock_download(self, name: str, cancel_event: Event) -> Iterator[None]:
        """Let one process download `name` while the others wait. If it dies, the next resumes from its last byte."""
        partial_path = self._entry.partial_directory / name
        partial_path.parent.mkdir(parents=True, exist_ok=True)
        lock_path = partial_path.with_name(f".{partial_path.name}.lock")
        with lock_path.open("ab") as lock_file:
            _wait_for_lock(lock_file, fcntl.LOCK_EX, cancel_event)
            self._download_lock_paths.add(lock_path)
            try:
                yield
            finally:
                self._download_lock_paths.discard(lock_path)
                fcntl.flock(lock_file, fcntl.LOCK_UN)  # close() alone would leave a forked child holding the lock

    def _send_heartbeats(self) -> None:
        for lock_path in self._download_lock_paths.copy():
            with suppress(OSError):
                os.utime(lock_path)

    def _resume_download(self, name: str, partial_path: Path, cancel_event: Event) -> str:
        """Append the missing bytes to `partial_path`. Return its mismatch with the manifest, or "" if it is valid."""
        expected, digest = self._files[name], xxhash.xxh3_64()
        with partial_path.open("a+b") as file:
            file.seek(0)
            while chunk := file.read(2**20):
                digest.update(chunk)
            try:
                for chunk in iter_chunks(self._url / name, file.tell(), expected.size, cancel_event, has_checksum=True):
                    file.write(chunk)
                    file.flush()
                    digest.update(chunk)
            except RemoteFileNotFoundError:
                return expected.find_mismatch(None)
            return expected.find_mismatch(file.tell(), digest.hexdigest())

    def _fetch_file(self, name: str, cancel_event: Event) -> None:
        path, partial_path = self.directory / name, self._entry.partial_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock_download(name, cancel_event):
            if self._is_cached(name):
                return
            for _ in range(2):  # a mismatch can come from the transfer, or from an earlier process's partial file
                if not (mismatch := self._resume_download(name, partial_path, cancel_event)):
                    partial_path.rename(path)  # no fsync: every read is verified, and a corrupt file is fetched again
                    return
                partial_path.unlink()
            raise IntegrityError(f"{self._url / name} {mismatch}")

    def _discard_if_corrupt(self, name: str, cancel_event: Event) -> None:
        with self._lock_download(name, cancel_event):  # another process may be replacing the file
            if find_file_error(self.directory / name, self._files[name], verify_checksum=True):
                (self.directory / name).unlink(missing_ok=True)

    def discard_corrupt_files(self, names: list[str]) -> None:
        """Remove the cached files in `names` that do not match the manifest."""
        with translate_cache_errors(), suppress(FileNotFoundError):
            map_in_threads(self._discard_if_corrupt, names, on_poll=self._send_heartbeats)

    def _download_files(self, names: list[str]) -> None:
        self.check_free_space(names)
        total_bytes = sum(self._files[name].size for name in names)

        def count_fetched_bytes() -> int:  # reads the disk, to include other processes' downloads
            return total_bytes - sum(map(self._count_missing_bytes, names))

        def report_progress() -> None:
            self._send_heartbeats()
            bar.update(count_fetched_bytes() - bar.n)

        show_bar = total_bytes >= _MIN_PROGRESS_BAR_BYTES and os.environ.get("LOCAL_RANK", "0") == "0"
        label, initial = f"Fetching {format_bytes(total_bytes)}", count_fetched_bytes()
        with create_progress_bar(label, total_bytes, initial=initial, show=show_bar) as bar:
            map_in_threads(self._fetch_file, names, on_poll=report_progress)

    def fetch_files(self, names: list[str]) -> None:
        """Download the files in `names` that are not cached, in parallel."""
        attempt_count = 0
        while missing_names := [name for name in names if not self._is_cached(name)]:
            if (attempt_count := attempt_count + 1) > _MAX_FETCH_ATTEMPTS:
                raise UserError(f"Another process keeps deleting {self.directory}. Set NCD_CACHE to another directory.")
            with translate_cache_errors(), suppress(FileNotFoundError):
                self._download_files(missing_names)
