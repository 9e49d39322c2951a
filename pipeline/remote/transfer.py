"""Reading and listing files at URLs. Every request is retried, and an interrupted read resumes from its last byte."""

import io
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from http import HTTPStatus
from threading import Event
from typing import Any, BinaryIO, NamedTuple

import xxhash

from pipeline.atomic_io import compute_file_checksum
from pipeline.pack.format import FileRecord
from pipeline.remote.errors import RemoteFileNotFoundError, create_changed_error, get_error_response
from pipeline.remote.filesystems import PARALLEL_REQUESTS
from pipeline.remote.http import (
    CHUNK_BYTES,
    VersionCheck,
    check_content_encoding,
    format_range_header,
    probe_file,
    stream_range,
)
from pipeline.remote.retry import RetryState, call_with_retry
from pipeline.remote.url import Location, Url

BLOCK_BYTES = 2**23  # the size of one range request
_PREFETCH_BLOCKS = 4  # fsspec's background cache prefetches only one: at 100 ms latency it reads about 3 times slower
_MAX_CACHED_BLOCKS = 16  # Parquet columns are read in an interleaved order, each from a different offset


class FileInfo(NamedTuple):
    size: int
    version: str = ""  # changes when the file is replaced
    supports_ranges: bool = True


def _is_range_error(error: Exception) -> bool:
    return get_error_response(error).status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE


def _request_file_info(url: Url) -> FileInfo:
    if url.is_http:
        try:
            return FileInfo(*probe_file(url))
        except Exception as error:
            if _is_range_error(error):
                return FileInfo(0)
            raise
    filesystem = url.filesystem
    info = filesystem.info(url.unredacted)
    if info["type"] == "directory":
        raise IsADirectoryError
    if url.scheme == "hf":  # its `info` is cached
        from huggingface_hub import get_hf_file_metadata

        file_url = filesystem.url(url.unredacted)
        info = info | {"ETag": get_hf_file_metadata(file_url, filesystem.token, endpoint=filesystem.endpoint).etag}
    return FileInfo(info["size"], str(info.get("ETag") or info.get("generation") or info.get("mtime") or ""))


def get_file_info(url: Url, cancel_event: Event | None = None) -> FileInfo:
    """Return the size, version and range support of the file at `url`. Setting `cancel_event` aborts."""
    info = call_with_retry(url, lambda: _request_file_info(url), cancel_event)
    if url.version not in ("", info.version):
        raise create_changed_error(url)
    return info


def _stream_s3_range(url: Url, start: int, end: int | None, check_version: VersionCheck) -> Iterator[bytes]:
    """Stream the range in one request, which avoids a round trip and buffer copies per block."""
    from fsspec.asyn import sync

    filesystem, range_header = url.filesystem, format_range_header(start, end)
    response = filesystem.call_s3("get_object", Bucket=url.host, Key=url.path[1:], Range=range_header)
    try:
        check_content_encoding(url, response.get("ContentEncoding", ""))
        check_version(response.get("ETag", ""))
        while chunk := sync(filesystem.loop, response["Body"].read, CHUNK_BYTES):
            yield chunk
    finally:
        filesystem.loop.call_soon_threadsafe(response["Body"].close)


def _stream_blocks(url: Url, start: int, end: int | None, check_version: VersionCheck) -> Iterator[bytes]:
    options = {"cache_type": "none"} if url.scheme == "hf" else {}  # its read-ahead buffer would be discarded
    while end is None or start < end:
        block_end = start + BLOCK_BYTES if end is None else min(start + BLOCK_BYTES, end)
        block = url.filesystem.cat_file(url.unredacted, start=start, end=block_end, **options)
        if url.version:  # these backends return no headers, so the version costs a request
            check_version(_request_file_info(url).version)
        if block:
            yield block
        if len(block) < block_end - start:
            return
        start = block_end


def iter_chunks(
    url: Url, start: int = 0, end: int | None = None, cancel_event: Event | None = None, *, has_checksum: bool = False
) -> Iterator[bytes]:
    """Yield the bytes of `url` from `start` up to `end` or the end of the file. Setting `cancel_event` aborts.

    All bytes are from one version of the file, unless `has_checksum` says that the caller verifies them: mirrors of
    one file can have different ETags.
    """
    retry_state, expected_version = RetryState(url, cancel_event), url.version
    stream = stream_range if url.is_http else _stream_s3_range if url.scheme == "s3" else _stream_blocks

    def check_version(version: str) -> None:
        nonlocal expected_version
        expected_version = expected_version or version
        if version != expected_version and not has_checksum:
            raise create_changed_error(url)

    while end is None or start < end:
        try:
            for chunk in stream(url, start, end, check_version):
                retry_state.record_progress()
                start += len(chunk)
                yield chunk
            return
        except Exception as error:
            if _is_range_error(error):
                return
            retry_state.handle_error(error)


def read_bytes(url: Url, max_bytes: int, cancel_event: Event | None = None) -> bytes:
    """Return up to `max_bytes` bytes from the start of the file at `url`. Setting `cancel_event` aborts."""
    return b"".join(iter_chunks(url, 0, max_bytes, cancel_event))


def get_size_if_present(url: Url, cancel_event: Event | None = None) -> int | None:
    """Return the size of the file at `url`, or None if it does not exist."""
    try:
        return get_file_info(url, cancel_event).size
    except RemoteFileNotFoundError:
        return None


def get_file_size(location: Location, cancel_event: Event | None = None) -> int | None:
    """Return the size of the local or remote file at `location`, or None if it does not exist."""
    if isinstance(location, Url):
        return get_size_if_present(location, cancel_event)
    return location.stat().st_size if location.is_file() else None


def map_in_threads[Item, Result](
    function: Callable[[Item, Event], Result],
    items: Iterable[Item],
    thread_count: int = PARALLEL_REQUESTS,
    on_poll: Callable[[], object] = lambda: None,
) -> list[Result]:
    """Return `function(item, cancel_event)` for all `items`, computed on `thread_count` threads.

    The first exception or interrupt sets `cancel_event`. The calling thread runs `on_poll` every 0.25 s.
    """
    cancel_event, pool = Event(), ThreadPoolExecutor(thread_count, "transfer")
    try:
        futures = [pool.submit(function, item, cancel_event) for item in items]
        pending = set(futures)
        while pending:
            done, pending = wait(pending, 0.25, FIRST_EXCEPTION)
            for future in done:
                future.result()
            on_poll()
        return [future.result() for future in futures]
    finally:
        cancel_event.set()
        pool.shutdown(cancel_futures=True)


def list_files(directory: Url) -> dict[str, int]:
    """Return the size of every file under `directory`, which is not an HTTP URL, keyed by its relative path."""

    def request_listing() -> dict[str, int]:
        infos = directory.filesystem.find(directory.unredacted, detail=True)
        # Use the backend's canonical name, which for the Hub can differ from the URL.
        prefix = directory.filesystem.info(directory.unredacted)["name"].rstrip("/") + "/" if infos else ""
        paths = (path for path in infos if path.startswith(prefix) and not path.endswith("/"))
        return {path.removeprefix(prefix): infos[path]["size"] for path in paths}

    return call_with_retry(directory, request_listing)


class _SequentialReader:
    """Emulates range requests for a server that does not support them. Seeking backward restarts the download."""

    def __init__(self, url: Url, cancel_event: Event) -> None:
        self._url, self._cancel_event = url, cancel_event
        self._restart_stream()

    def _restart_stream(self) -> None:
        self._chunks = iter_chunks(self._url, cancel_event=self._cancel_event)
        self._buffer, self._buffer_offset = bytearray(), 0

    def read_range(self, start: int, end: int) -> bytes:
        if start < self._buffer_offset:
            self._restart_stream()
        while True:
            skipped_bytes = min(start - self._buffer_offset, len(self._buffer))
            del self._buffer[:skipped_bytes]
            self._buffer_offset += skipped_bytes
            if self._buffer_offset + len(self._buffer) >= end or not (chunk := next(self._chunks, b"")):
                return bytes(self._buffer[: end - start])
            self._buffer += chunk


class _RemoteFile(io.RawIOBase):
    """A seekable binary file at a URL, with prefetching and an in-memory LRU block cache."""

    def __init__(self, url: Url, info: FileInfo) -> None:
        self._url, self._size, self._position = url, info.size, 0
        self._cancel_event = Event()
        self._sequential_reader = None if info.supports_ranges else _SequentialReader(url, self._cancel_event)
        self._pool = ThreadPoolExecutor(_PREFETCH_BLOCKS if info.supports_ranges else 1, "transfer")
        self._blocks: OrderedDict[int, Future[bytes]] = OrderedDict()  # least recently used first

    def _fetch_block(self, block_index: int) -> bytes:
        start = block_index * BLOCK_BYTES
        end = min(start + BLOCK_BYTES, self._size)
        if self._sequential_reader:
            block = self._sequential_reader.read_range(start, end)
        else:
            block = b"".join(iter_chunks(self._url, start, end, self._cancel_event))
        if len(block) != end - start:
            raise create_changed_error(self._url)
        return block

    def _get_block(self, block_index: int) -> bytes:
        # Prefetch only on sequential access: reading a header or a footer needs no further blocks.
        prefetch_count = _PREFETCH_BLOCKS if block_index - 1 in self._blocks else 0
        for index in range(block_index, block_index + prefetch_count + 1):
            if index not in self._blocks and index * BLOCK_BYTES < self._size:
                self._blocks[index] = self._pool.submit(self._fetch_block, index)
        self._blocks.move_to_end(block_index)
        while len(self._blocks) > _MAX_CACHED_BLOCKS:
            self._blocks.popitem(last=False)[1].cancel()
        return self._blocks[block_index].result()

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        block_index, offset = divmod(self._position, BLOCK_BYTES)
        data = memoryview(self._get_block(block_index))[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(f"cannot seek to negative offset {position}")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._cancel_event.set()
        self._pool.shutdown(cancel_futures=True)
        self._blocks.clear()
        super().close()


def open_file(location: Location, *, has_checksum: bool = False) -> BinaryIO:
    """Open the file at `location` for binary reading. A remote file is seekable, and is never written to disk.

    Reading fails if the remote file is replaced, unless `has_checksum` says that the caller verifies it.
    """
    if isinstance(location, Url):
        info = get_file_info(location)
        return io.BufferedReader(
            _RemoteFile(location if has_checksum else replace(location, version=info.version), info)
        )
    return location.open("rb")


def find_file_error(
    location: Location, expected: FileRecord, *, verify_checksum: bool, cancel_event: Event | None = None
) -> str:
    """Describe how the size of the file at `location`, and optionally its checksum, differ from `expected`, if so."""
    size = get_file_size(location, cancel_event)
    if not verify_checksum or size != expected.size:
        return expected.find_mismatch(size)
    if not isinstance(location, Url):
        return expected.find_mismatch(size, compute_file_checksum(location))
    digest = xxhash.xxh3_64()
    for chunk in iter_chunks(location, 0, size, cancel_event, has_checksum=True):
        digest.update(chunk)
    return expected.find_mismatch(size, digest.hexdigest())
