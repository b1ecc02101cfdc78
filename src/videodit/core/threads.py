"""Running I/O and native code side by side."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = min(16, max(4, os.cpu_count() or 1))


def map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map in threads and in order, but only a little ahead, so that memory stays flat."""
    pool = ThreadPoolExecutor(_THREADS)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
