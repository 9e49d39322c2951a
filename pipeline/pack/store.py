"""Storage backends for a pack's files: a local directory, or a URL with a local cache."""

import weakref
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.pack.format import CORRUPTION_HINT, MANIFEST, PLAN, create_unfinished_error, parse_manifest, read_manifest
from pipeline.remote import transfer
from pipeline.remote.cache import CacheEntry, Fetcher, IntegrityError, list_cache_entries
from pipeline.remote.errors import HostUnreachableError, RemoteFileNotFoundError, get_not_found_hint
from pipeline.remote.url import Url

_MAX_MANIFEST_BYTES = 2**28  # about 200 bytes per shard


class LocalStore:
    """The pack in `directory`. It has the methods of `RemoteStore`, but never downloads."""

    def __init__(self, directory: Path) -> None:
        self.location = self.directory = directory
        self._cache_entry = CacheEntry(directory.resolve())
        if self._cache_entry.is_fetched_pack:  # a cached pack that was opened by path must not be cleared while in use
            weakref.finalize(self, self._cache_entry.acquire().close)
        self.manifest = read_manifest(directory)

    @property
    def manifest_bytes(self) -> bytes:
        return (self.directory / MANIFEST).read_bytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStore, (self.directory,)

    def check_free_space(self, names: list[str]) -> None:
        pass

    def fetch_files(self, names: list[str]) -> None:
        pass

    def repair_file(self, name: str) -> None:
        if self._cache_entry.is_fetched_pack:
            raise UserError(
                f"{name} is missing or corrupt in the cached pack {self.directory}. Pass the pack's URL to fetch it."
            )


class RemoteStore:
    """The pack at `url` with the manifest `content`. It stays bound to that manifest if the remote pack changes."""

    def __init__(self, url: Url, content: bytes) -> None:
        self.location, self.manifest_bytes = url, content
        self.manifest = parse_manifest(content, str(url))
        self._fetcher = Fetcher(url, content, self.manifest.files)
        self.directory = self._fetcher.directory

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self.location, self.manifest_bytes)

    def check_free_space(self, names: list[str]) -> None:
        """Raise `UserError` if the files `names` do not fit in the cache."""
        self._fetcher.check_free_space(names)

    def fetch_files(self, names: list[str]) -> None:
        """Download the files in `names` that are not cached."""
        try:
            self._fetcher.fetch_files(names)
        except IntegrityError as error:
            if read_remote_manifest(self.location) != self.manifest_bytes:
                raise UserError(
                    f"The pack at {self.location} has been replaced or removed since it was opened. "
                    "Restore it, or rerun the command to use the current version."
                ) from None
            raise UserError(f"{error}. {CORRUPTION_HINT}") from None

    def repair_file(self, name: str) -> None:
        """Download the file `name` if its cached copy is missing or corrupt."""
        self._fetcher.discard_corrupt_files([name])
        self.fetch_files([name])


Store = LocalStore | RemoteStore


def read_remote_manifest(url: Url, name: str = MANIFEST) -> bytes | None:
    """Download the manifest of the pack at `url` from its file `name`, or return None if it does not exist."""
    try:
        return transfer.read_bytes(url / name, _MAX_MANIFEST_BYTES)
    except RemoteFileNotFoundError:
        return None


def _list_cached_copies(url: Url) -> list[Path]:
    return [entry.directory for entry in list_cache_entries() if entry.is_fetched_pack and str(url) in entry.urls]


def open_remote_store(url: Url) -> RemoteStore:
    """Open the pack at `url`. The manifest is always downloaded, so a stale cache entry is never used."""
    try:
        content = read_remote_manifest(url)
    except HostUnreachableError as error:
        copies = " or ".join(map(str, _list_cached_copies(url)))
        hint = f" To use the cached copy, pass the path {copies}." if copies else ""
        raise UserError(f"{error}{hint}") from None
    if content is None:
        if transfer.get_size_if_present(url / PLAN) is not None:
            raise create_unfinished_error(url)
        raise UserError(f"{url} is not a pack: it has no {MANIFEST}. {get_not_found_hint(url)}")
    return RemoteStore(url, content)


def find_cached_store(url: Url, fingerprint: str) -> RemoteStore | None:
    """Open the cached copy of `url` with `fingerprint`, if any. Send no request: a recorded URL has no credentials."""
    for directory in _list_cached_copies(url):
        if read_manifest(directory).fingerprint == fingerprint:
            return RemoteStore(url, (directory / MANIFEST).read_bytes())
    return None
