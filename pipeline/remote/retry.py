"""The retry policy of every request: exponential backoff, Retry-After, and a timeout that progress resets."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from pipeline.console import log_message
from pipeline.errors import UserError
from pipeline.remote.errors import HostUnreachableError, get_error_response, raise_if_permanent, summarize_error
from pipeline.remote.filesystems import get_retry_timeout, get_stall_timeout
from pipeline.remote.url import Url

_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 5.0
_MAX_RETRY_AFTER_SECONDS = 3600
_FIRST_RESPONSE_TIMEOUT_SECONDS = 1.0  # the retry timeout for a server that has never responded


class RetryState:
    """The retry state of one transfer of `url`. Progress resets its timeout, and setting `cancel_event` aborts it."""

    def __init__(self, url: Url, cancel_event: threading.Event | None = None) -> None:
        self._url, self._cancel_event = url, cancel_event or threading.Event()
        self._failure_count, self._elapsed_seconds, self._attempt_start_time = 0, 0.0, 0.0

    def record_progress(self) -> None:
        self._url.client.has_response, self._failure_count, self._elapsed_seconds = True, 0, 0.0
        if self._cancel_event.is_set():
            raise CancelledError

    def handle_error(self, error: Exception) -> None:
        """Sleep until the next attempt, or raise `UserError` if `error` is permanent or the timeout has expired."""
        if isinstance(error, UserError | CancelledError):
            raise error
        raise_if_permanent(self._url, error)
        if self._failure_count:  # an attempt that outlasted the stall timeout was sending data until then
            self._elapsed_seconds += min(time.monotonic() - self._attempt_start_time, get_stall_timeout())
        response, summary = get_error_response(error), summarize_error(error)
        has_response = self._url.client.has_response or response.status
        timeout_seconds = get_retry_timeout() if has_response else _FIRST_RESPONSE_TIMEOUT_SECONDS
        remaining_seconds = timeout_seconds - self._elapsed_seconds
        if remaining_seconds <= 0 and not has_response:
            raise HostUnreachableError(
                f"Cannot connect to {self._url} ({summary}). Check the URL and the network connection."
            ) from None
        if remaining_seconds <= 0:
            raise UserError(
                f"The transfer of {self._url} made no progress for {timeout_seconds:g} s ({summary}). "
                "Rerun the command to resume. NCD_TIMEOUT sets the retry timeout in seconds."
            ) from None
        backoff_seconds = min(_INITIAL_BACKOFF_SECONDS * 2 ** min(self._failure_count, 16), _MAX_BACKOFF_SECONDS)
        delay_seconds = max(min(backoff_seconds, remaining_seconds), response.retry_after_seconds)
        if delay_seconds > _MAX_BACKOFF_SECONDS:
            message = f"The server of {self._url} requests a delay of {delay_seconds:,.0f} s ({summary})."
            if delay_seconds > _MAX_RETRY_AFTER_SECONDS:
                raise UserError(f"{message} Rerun the command after that time to resume.") from None
            log_message(f"{message} Waiting.")
        if self._cancel_event.wait(delay_seconds):
            raise CancelledError
        self._failure_count += 1
        self._elapsed_seconds += delay_seconds
        self._attempt_start_time = time.monotonic()


def call_with_retry[T](url: Url, request: Callable[[], T], cancel_event: threading.Event | None = None) -> T:
    """Return the result of `request`, which accesses `url`. Retry transient errors until `cancel_event` is set."""
    retry_state = RetryState(url, cancel_event)
    while True:
        try:
            result = request()
        except Exception as error:
            retry_state.handle_error(error)
        else:
            url.client.has_response = True
            return result
