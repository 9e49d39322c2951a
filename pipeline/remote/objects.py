"""Writing single files to an object store or a file:// URL. A file is complete or absent."""

import math
import shutil
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from threading import Event
from typing import Any

from pipeline.atomic_io import lock_file, open_atomic, write_bytes
from pipeline.errors import UserError
from pipeline.remote.errors import get_error_response
from pipeline.remote.retry import call_with_retry
from pipeline.remote.transfer import map_in_threads
from pipeline.remote.url import Url

PART_BYTES = 2**24  # a larger file is a multipart upload on S3
_MAX_PART_COUNT = 10_000  # S3's limit
_PARALLEL_PARTS = 4


def write_file(url: Url, content: bytes) -> None:
    """Write `content` to `url`, replacing any existing file."""
    if url.scheme == "file":
        call_with_retry(url, lambda: write_bytes(Path(url.path), content))
    else:
        call_with_retry(url, lambda: url.filesystem.pipe_file(url.unredacted, content))


def create_file_if_absent(url: Url, content: bytes) -> None:
    """Write `content` to `url` unless a file exists there. Of several concurrent calls, only one writes."""

    def create_local_file() -> None:
        path = Path(url.path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_file(path.with_name("lock"), f"Another process is writing {url}. Use another URL, or retry later."):
            if not path.exists():
                write_bytes(path, content)

    def create_object() -> None:
        try:
            url.filesystem.pipe_file(url.unredacted, content, mode="create")
        except OSError as error:
            status = get_error_response(error).status
            if status == HTTPStatus.NOT_IMPLEMENTED:  # an S3 server without conditional writes
                if not url.filesystem.exists(url.unredacted):
                    url.filesystem.pipe_file(url.unredacted, content)
            elif status != HTTPStatus.PRECONDITION_FAILED and not isinstance(error, FileExistsError):
                raise

    call_with_retry(url, create_local_file if url.scheme == "file" else create_object)


def _call_s3(url: Url, method: str, cancel_event: Event | None, **parameters: Any) -> Any:
    return call_with_retry(url, partial(url.filesystem.call_s3, method, Bucket=url.host, **parameters), cancel_event)


def _upload_multipart(path: Path, url: Url, cancel_event: Event) -> None:
    """Upload `path` in parts, each with its own retries. s3fs would abort the whole upload at a part's first error."""
    key, size = url.path[1:], path.stat().st_size
    part_bytes = max(PART_BYTES, math.ceil(size / _MAX_PART_COUNT))
    upload = {"Key": key, "UploadId": _call_s3(url, "create_multipart_upload", cancel_event, Key=key)["UploadId"]}

    def upload_part(index: int, part_cancel_event: Event) -> dict[str, Any]:
        with path.open("rb") as file:
            file.seek(index * part_bytes)
            body = file.read(part_bytes)
        response = _call_s3(url, "upload_part", part_cancel_event, PartNumber=index + 1, Body=body, **upload)
        return {"PartNumber": index + 1, "ETag": response["ETag"]}

    def raise_if_cancelled() -> None:
        if cancel_event.is_set():
            raise CancelledError

    try:
        parts = map_in_threads(upload_part, range(math.ceil(size / part_bytes)), _PARALLEL_PARTS, raise_if_cancelled)
        _call_s3(url, "complete_multipart_upload", cancel_event, MultipartUpload={"Parts": parts}, **upload)
    except Exception:
        with suppress(Exception):  # one attempt: `abort_multipart_uploads` removes what remains after a rerun
            url.filesystem.call_s3("abort_multipart_upload", Bucket=url.host, **upload)
        raise


def _copy_local_file(source_path: Path, destination_path: Path) -> None:
    with source_path.open("rb") as source, open_atomic(destination_path) as destination:
        shutil.copyfileobj(source, destination)


def upload_file(path: Path, url: Url, cancel_event: Event) -> None:
    """Copy the file at `path` to `url`. Setting `cancel_event` aborts."""
    if url.scheme == "s3" and path.stat().st_size > PART_BYTES:
        _upload_multipart(path, url, cancel_event)
    elif url.scheme == "file":
        call_with_retry(url, lambda: _copy_local_file(path, Path(url.path)), cancel_event)
    else:
        call_with_retry(url, lambda: url.filesystem.put_file(str(path), url.unredacted), cancel_event)


def abort_multipart_uploads(url: Url, size: int, cancel_event: Event) -> None:
    """Delete the parts that killed processes have uploaded for the file of `size` bytes at `url`."""
    if url.scheme != "s3" or size <= PART_BYTES:
        return
    key = url.path[1:]
    with suppress(UserError):  # the file is complete, and the user may lack these permissions
        for upload in _call_s3(url, "list_multipart_uploads", cancel_event, Prefix=key).get("Uploads", []):
            if upload["Key"] == key:
                _call_s3(url, "abort_multipart_upload", cancel_event, Key=key, UploadId=upload["UploadId"])
