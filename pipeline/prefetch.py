"""Prefetching of indexed items on a thread pool."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Prefetcher[Item]:
    """Calls `load_item` on `threads` threads for the `depth` indices that follow the last requested index."""

    def __init__(self, load_item: Callable[[int], Item], depth: int, threads: int = 1) -> None:
        self._load_item, self._depth = load_item, depth
        self._pool = ThreadPoolExecutor(threads, "loader")
        self._next_index = 0  # the index of `_pending[0]`
        self._pending: deque[Future[Item]] = deque()

    def get_item(self, index: int) -> Item:
        """Return `load_item(index)` or re-raise its exception. A non-sequential `index` cancels the pending loads."""
        if index != self._next_index:
            while self._pending:
                self._pending.pop().cancel()
            self._next_index = index
        while len(self._pending) <= self._depth:
            self._pending.append(self._pool.submit(self._load_item, index + len(self._pending)))
        self._next_index += 1
        return self._pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._pending.clear()
