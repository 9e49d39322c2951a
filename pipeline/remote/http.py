"""HTTP requests, without retries. A server may ignore or shorten a range, or send something other than the file."""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from pipeline.errors import UserError
from pipeline.remote.errors import RequestRejectedError, reject_web_page
from pipeline.remote.url import Url

CHUNK_BYTES = 2**20  # the size of one read from a response body; small enough to stay in the CPU cache
_COMPRESSION_PATTERN = re.compile(r"gzip|deflate|compress|zstd|\bbr\b", re.IGNORECASE)

VersionCheck = Callable[[str], None]  # receives the file's version in each response, before that response's bytes


def format_range_header(start: int, end: int | None) -> str:
    """Return the Range header for the bytes from `start` up to `end` (exclusive; None for the end of the file)."""
    return f"bytes={start}-{'' if end is None else end - 1}"


def check_content_encoding(url: Url, encoding: str, head: bytes = b"") -> None:
    """Raise `UserError` if a response for `url` that starts with `head` is compressed: its offsets would be wrong."""
    is_compressed = bool(_COMPRESSION_PATTERN.search(encoding))
    if "gzip" in encoding and url.suffix.lower() in (".gz", ".tgz"):  # the header may only describe the file itself
        is_compressed = False
        with suppress(zlib.error):
            is_compressed = zlib.decompressobj(wbits=31).decompress(head, 2) == b"\x1f\x8b"
    if is_compressed:
        raise RequestRejectedError(
            f"The server sends {url} with Content-Encoding: {encoding}, although the request does not accept it. "
            "Turn off the server's compression for these files, or download them and pass the local path."
        )


def _open_stream(url: Url, start: int, end: int | None) -> Any:
    """Send a GET request and return its body as a file, whose attribute `r` is the aiohttp response."""
    headers = {"Accept-Encoding": "identity"}
    if start or end is not None:
        headers["Range"] = format_range_header(start, end)
    # Passing a size avoids a HEAD request, which a presigned URL would reject.
    return url.filesystem.open(url.unredacted, block_size=0, size=1, headers=headers)


def _parse_content_range(url: Url, response: Any) -> tuple[int, int | None]:
    """Return the offset of the body of `response` in the file at `url`, and the file's size if it is stated."""
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        return 0, response.content_length
    if not (match := re.search(r"(\d+)-\d+/(\d+)?", response.headers.get("Content-Range", ""))):
        raise UserError(f"The server sends a part of {url} without a valid Content-Range. Download it another way.")
    return int(match[1]), int(match[2]) if match[2] else None


def _get_version(response: Any, size: int | None) -> str:
    return str(response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified") or size)


def stream_range(url: Url, start: int, end: int | None, check_version: VersionCheck) -> Iterator[bytes]:
    """Yield the bytes of `url` from `start` up to `end`, even if the server sends more, or fewer per response."""
    while end is None or start < end:
        with _open_stream(url, start, end) as file:
            position, size = _parse_content_range(url, file.r)
            chunk, offset = file.read(CHUNK_BYTES), position
            head = b"" if position else chunk
            reject_web_page(url, head, file.r.content_type)
            check_content_encoding(url, file.r.headers.get("Content-Encoding", ""), head)
            check_version(_get_version(file.r, size))
            while chunk and offset <= start:
                if bytes_in_range := chunk[max(start - position, 0) : None if end is None else end - position]:
                    yield bytes_in_range
                position += len(chunk)
                chunk = file.read(CHUNK_BYTES) if end is None or position < end else b""
            if file.r.status != HTTPStatus.PARTIAL_CONTENT or position == size != offset:
                return
        if not offset <= start < position:
            raise UserError(f"The server sends the wrong range of {url} for offset {start:,}. Download it another way.")
        start = position


def probe_file(url: Url) -> tuple[int, str, bool]:
    """Return the size and version of the file at `url`, and whether the server supports range requests."""
    with _open_stream(url, 0, 1) as file:
        size = _parse_content_range(url, file.r)[1]
        version, supports_ranges = _get_version(file.r, size), file.r.status == HTTPStatus.PARTIAL_CONTENT
    if size is None:
        size = sum(map(len, stream_range(url, 0, None, lambda version: None)))
    return size, version, supports_ranges
