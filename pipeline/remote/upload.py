"""Resumable upload of a pack to a URL. The manifest is written last, so an incomplete upload cannot be opened."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Event

from pipeline.console import create_progress_bar, format_bytes, log_message
from pipeline.errors import UserError
from pipeline.pack.format import (
    COLUMNS,
    CORRUPTION_HINT,
    MANIFEST,
    PLAN,
    UNFINISHED,
    Manifest,
    get_column_path,
    parse_manifest,
)
from pipeline.pack.reader import Pack
from pipeline.pack.store import read_remote_manifest
from pipeline.remote import objects
from pipeline.remote.cache import CacheEntry
from pipeline.remote.errors import RemoteFileNotFoundError, RequestRejectedError
from pipeline.remote.retry import call_with_retry
from pipeline.remote.transfer import find_file_error, list_files, map_in_threads
from pipeline.remote.url import Url

_PARALLEL_FILES = 4  # the parts of each file are buffered in memory, and uploaded in parallel too


def _check_destination(url: Url) -> dict[str, int]:
    """Return the sizes of the files under `url`. Raise `UserError` if it is not writable or contains unrelated data."""
    if url.scheme not in ("s3", "gs", "file"):
        raise UserError(f"Cannot upload a pack to {url}: unsupported scheme. Use an s3://, gs:// or file:// URL.")
    try:
        remote_sizes = list_files(url)
    except RemoteFileNotFoundError:
        raise UserError(f"The bucket of {url} does not exist. Create it, or check the URL.") from None
    if remote_sizes and not any(name.partition("/")[0] in (MANIFEST, UNFINISHED) for name in remote_sizes):
        raise UserError(f"Cannot upload to {url}: it contains data that is not a pack. Use a new or empty prefix.")
    return remote_sizes


def _is_corrupt_manifest_of(pack: Pack, url: Url, content: bytes) -> bool:
    """Return whether the manifest `content` is unreadable, and the index at `url` is that of `pack`."""
    with suppress(UserError):
        parse_manifest(content, str(url))
        return False
    names, records = map(get_column_path, COLUMNS), pack.manifest.files
    return not any(find_file_error(url / name, records[name], verify_checksum=True) for name in names)


def _remove_plan(url: Url) -> None:
    if url.scheme == "file":
        shutil.rmtree(Path(url.path, UNFINISHED), ignore_errors=True)
        return
    with suppress(UserError):  # the pack is already complete, and the user may lack permission to delete
        call_with_retry(url / PLAN, lambda: url.filesystem.rm_file((url / PLAN).unredacted))


def _claim_destination(pack: Pack, url: Url, manifest_bytes: bytes) -> bytes | None:
    """Reserve `url` for `pack` by a conditional write of `manifest_bytes` to `PLAN`. Return the manifest at `url`."""
    if (remote_manifest := read_remote_manifest(url)) is None:
        if read_remote_manifest(url, PLAN) is None:
            objects.create_file_if_absent(url / PLAN, manifest_bytes)
        plan = read_remote_manifest(url, PLAN)
        remote_manifest = read_remote_manifest(url)  # another upload may have finished and removed its plan
        if remote_manifest is not None:
            _remove_plan(url)
        elif plan != manifest_bytes:
            raise UserError(
                f"{url} contains a partial upload of a different pack. Use another URL, or delete that upload."
            )
    if remote_manifest not in (None, manifest_bytes) and not _is_corrupt_manifest_of(pack, url, remote_manifest):
        raise UserError(f"{url} already contains a different pack. Use another URL, or delete that pack.")
    return remote_manifest


def upload_pack(pack: Pack, url: Url) -> None:
    """Upload the files of `pack` that are missing or corrupt at `url`. Existing files are read back to verify them."""
    remote_sizes, records, manifest_bytes = _check_destination(url), pack.manifest.files, pack.store.manifest_bytes
    has_manifest = _claim_destination(pack, url, manifest_bytes) == manifest_bytes
    pack.store.fetch_files([name for name, record in records.items() if remote_sizes.get(name) != record.size])
    completed_sizes: list[int] = []

    def sync_file(name: str, cancel_event: Event) -> bool:
        """Upload the file `name` unless the remote copy is valid, and return whether it was uploaded."""
        path, file_url, record = pack.path / name, url / name, records[name]

        def is_remote_copy_valid() -> bool:
            return not find_file_error(file_url, record, verify_checksum=True, cancel_event=cancel_event)

        if needs_upload := name not in remote_sizes or not is_remote_copy_valid():
            pack.store.fetch_files([name])
            if mismatch := find_file_error(path, record, verify_checksum=True):
                raise UserError(f"{path} {mismatch}. {CORRUPTION_HINT}")
            try:
                objects.upload_file(path, file_url, cancel_event)
            except RequestRejectedError:  # a retried request or another process may have completed the upload
                if not is_remote_copy_valid():
                    raise
        objects.abort_multipart_uploads(file_url, record.size, cancel_event)
        completed_sizes.append(record.size)
        return needs_upload

    total_bytes = sum(record.size for record in records.values())
    label = f"{'Verifying' if has_manifest else 'Uploading'} {format_bytes(total_bytes)}"
    with create_progress_bar(label, total_bytes) as bar:
        uploaded = map_in_threads(sync_file, records, _PARALLEL_FILES, lambda: bar.update(sum(completed_sizes) - bar.n))
    if not has_manifest:
        objects.write_file(url / MANIFEST, manifest_bytes)
    elif any(uploaded):
        log_message(f"Replaced {sum(uploaded):,} missing or corrupt file(s) at {url}.")
    else:
        log_message(f"{url} already contains this pack.")
    _remove_plan(url)


def write_and_upload(write_pack: Callable[[Path], Pack], url: Url) -> Manifest:
    """Call `write_pack` on a cache directory and upload the result to `url`. After an error, both steps can resume."""
    _check_destination(url)  # fail before the pack is built
    entry = CacheEntry.from_upload_url(url)
    with entry.acquire(url):
        try:
            pack = write_pack(entry.directory)
            upload_pack(pack, url)
        except UserError as error:
            if not entry.directory.exists():
                raise
            hint = f"The files built for {url} remain in {entry.directory}. Remove them with `ncd cache clear {url}`."
            raise UserError(f"{error} {hint}") from None
    entry.clear()
    return pack.manifest
