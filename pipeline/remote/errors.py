"""Errors of requests, and the classification of each library's exceptions as permanent or transient."""

import errno
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from pipeline.errors import UserError, redact_secrets
from pipeline.remote.filesystems import BACKENDS
from pipeline.remote.url import Location, Url

_TRANSIENT_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505, 507, 511}
_TRANSIENT_S3_CODE_PATTERN = re.compile(  # S3 reports these with a status such as 400 or 409
    "RequestTimeout|Throttl|SlowDown|InternalError|IncompleteBody|BadDigest|SHA256Mismatch|OperationAborted|Conflict"
)
_AUTH_ERROR_PATTERN = re.compile("Permission|Credential|Profile|Token|Refresh|Gated")  # matches exception class names


class RequestRejectedError(UserError):
    """The server responded, and repeating the request would not change the response."""


class RemoteFileNotFoundError(RequestRejectedError):
    """The server reported that the file does not exist."""


class HostUnreachableError(UserError):
    """The server has not responded to any request."""


class ErrorResponse(NamedTuple):
    status: int | None = None
    headers: Mapping[str, str] = {}  # accepts lowercase names
    s3_code: str = ""

    @property
    def retry_after_seconds(self) -> float:
        """The delay that the Retry-After header requests, as seconds or as a date. It is 0 without a valid header."""
        value = self.headers.get("retry-after", "")
        with suppress(ValueError):
            return max(0.0, float(value))
        with suppress(ValueError):
            server_date = self.headers.get("date")  # the local clock may differ from the server's
            now = parsedate_to_datetime(server_date).timestamp() if server_date else time.time()
            return max(0.0, parsedate_to_datetime(value).timestamp() - now)
        return 0.0

    @property
    def is_transient(self) -> bool:
        is_transient_code = bool(_TRANSIENT_S3_CODE_PATTERN.search(self.s3_code))
        return self.status in _TRANSIENT_STATUSES or is_transient_code or self.retry_after_seconds > 0


def get_not_found_hint(url: Url) -> str:
    """Return the fix to suggest if `url` is not found. The Hub also reports a private repository as not found."""
    return f"Check the URL. {BACKENDS['hf'].credentials_hint}" if url.scheme == "hf" else "Check the URL."


def create_changed_error(url: Url) -> UserError:
    return UserError(
        f"The source changed while it was being read: {url} has a new ETag, modification time or size. Delete any "
        "unfinished output, then rerun the command."
    )


def reject_web_page(location: Location, head: bytes, content_type: str = "") -> None:
    """Raise `RequestRejectedError` if `head`, the first bytes at `location`, is HTML."""
    head = head[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if head.startswith(b"<") and (b"html" in head or "html" in content_type):
        raise RequestRejectedError(
            f"{location} is a web page, not a data file. A sign-in, preview or confirmation page, such as Google "
            "Drive's, cannot be followed: use the file's direct URL, or download it with a browser."
        )


def _iter_causes(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__ or getattr(error, "kwargs", {}).get("error")  # botocore stores its cause in `kwargs`


def get_error_response(error: Exception) -> ErrorResponse:
    """Return the HTTP response that caused `error`, or an empty one. Each library uses different attributes."""
    for cause in _iter_causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            metadata, code = response.get("ResponseMetadata", {}), response.get("Error", {}).get("Code") or ""
            return ErrorResponse(metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {}), code)
        if type(cause).__name__ == "HttpError":  # gcsfs
            return ErrorResponse(cause.code)
        for owner, attribute in ((response, "status_code"), (cause, "status")):  # the Hub, aiohttp
            if isinstance(status := getattr(owner, attribute, None), int) and status >= 300:
                return ErrorResponse(status, getattr(owner, "headers", None) or {})
    return ErrorResponse(403 if str(error).startswith("Forbidden") else None)  # gcsfs


def summarize_error(error: Exception) -> str:
    """Return the cause of `error` in a few words, without secrets."""
    status, _, s3_code = get_error_response(error)
    if status:
        return f"HTTP status {status}" if s3_code in ("", str(status)) else f"HTTP status {status}, {s3_code}"
    if isinstance(error, TimeoutError):
        return "request timed out"
    summary = re.split("\n|: <", str(error))[0]  # the remainder is the library's debugging output
    return redact_secrets(summary.rstrip(".: ")) or type(error).__name__


def raise_if_permanent(url: Url, error: Exception) -> None:
    """Raise a `UserError` that names the cause, unless repeating the request for `url` could resolve `error`."""
    response, summary, class_name = get_error_response(error), summarize_error(error), type(error).__name__
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError) or response.status == 404:
        raise RemoteFileNotFoundError(f"{url} does not exist. {get_not_found_hint(url)}") from None
    if response.is_transient:
        return
    if reason := next(filter(None, (getattr(cause, "verify_message", "") for cause in _iter_causes(error))), ""):
        variable = "AWS_CA_BUNDLE" if url.scheme == "s3" else "SSL_CERT_FILE"
        raise UserError(
            f"Cannot verify the TLS certificate of {url} ({reason.rstrip('.')}). If a private certificate authority "
            f"issued it, set {variable} to that authority's PEM file."
        ) from None
    if "Redirect" in class_name:
        cause = "in a loop" if class_name == "TooManyRedirects" else "to an invalid URL"
        raise RequestRejectedError(f"The server redirects {url} {cause}. Use the file's direct URL.") from None
    if response.status in (401, 403) or _AUTH_ERROR_PATTERN.search(class_name):
        hint = BACKENDS[url.scheme].credentials_hint
        raise RequestRejectedError(f"Access denied to {url} ({summary}). {hint}") from None
    if response.status or isinstance(error, ValueError) or class_name == "ParamValidationError":
        hints: dict[int | None, str] = {
            407: "Add the proxy's credentials to HTTP_PROXY and HTTPS_PROXY.",
            507: "Free space on the server, then rerun the command.",
        }
        hint = hints.get(response.status, "Check the URL.")
        raise RequestRejectedError(f"The request for {url} was rejected ({summary}). {hint}") from None
    if url.scheme == "file" and getattr(error, "errno", None) not in (errno.EIO, errno.ESTALE):
        raise UserError(f"Cannot access {url}: {summary}. Fix the error, then rerun the command.") from None
