"""Signals that request a checkpoint. The handler only records them, and the loop acts between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SAVE_AND_CONTINUE = 1  # any larger request is a signal number, and means save and exit


class SignalHandler:
    def __init__(self) -> None:
        self._request = 0
        self._exits_immediately = False

    @contextmanager
    def exit_immediately(self) -> Iterator[None]:
        """Exit on a stop signal without a checkpoint, during long work such as a download."""
        self._exits_immediately = True
        try:
            yield
        finally:
            self._exits_immediately = False

    def record_signal(self, signal_number: int, _frame: object) -> None:
        if self._exits_immediately and signal_number != signal.SIGUSR1:
            raise SystemExit(128 + signal_number)
        self._request = max(self._request, SAVE_AND_CONTINUE if signal_number == signal.SIGUSR1 else signal_number)

    def pop_request(self) -> int:
        request, self._request = self._request, 0
        return request


@contextmanager
def install_signal_handler() -> Iterator[SignalHandler]:
    handler = SignalHandler()
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # only that thread may install handlers
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            previous_handlers[signal_number] = signal.signal(signal_number, handler.record_signal)
    try:
        yield handler
    finally:
        for signal_number, previous in previous_handlers.items():
            signal.signal(signal_number, previous)
