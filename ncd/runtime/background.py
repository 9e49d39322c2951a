"""Run a function concurrently with training or scoring."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def start_in_background[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function`, which must write no file, on a daemon thread. An executor's thread would delay the exit."""
    future = Future[Result]()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run_function, daemon=True).start()
    return future
