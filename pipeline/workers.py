"""Worker processes that preserve order, bound their backlog, and never outlive or deadlock their parent."""

import ctypes
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import batched

from pipeline.errors import UserError

_CHUNK_SIZE = 32  # items per message; a RAVEN archive member is 411 kB
_MAX_BACKLOG = 40  # chunks in flight, which bounds the parent's memory on machines with many cores
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def get_core_count() -> int:
    return len(os.sched_getaffinity(0))


def set_parent_death_signal(signal_number: signal.Signals) -> None:
    """Make the kernel send `signal_number` to this process when its parent exits."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal_number))


def retain_freed_memory() -> None:
    """Stop glibc from returning freed memory to the kernel, which causes page faults in every chunk or step."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 2**25)  # glibc's maximum
    mallopt(_M_TRIM_THRESHOLD, 2**27)


def _initialize_worker(parent_pid: int) -> None:
    retain_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    set_parent_death_signal(signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def _map_chunk[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    return [function(item) for item in items]


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed on `workers` processes."""
    if workers == 1:
        yield from map(function, items)
        return
    backlog: deque[Future[list[Result]]] = deque()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _initialize_worker, (os.getpid(),))
    try:
        for chunk in batched(items, _CHUNK_SIZE):
            backlog.append(pool.submit(_map_chunk, function, chunk))
            if len(backlog) >= min(4 * workers, max(_MAX_BACKLOG, workers + 1)):
                yield from backlog.popleft().result()
        while backlog:
            yield from backlog.popleft().result()
    except BrokenProcessPool:
        raise UserError(
            f"A worker process died, possibly out of memory. Rerun with --workers below {workers}."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
