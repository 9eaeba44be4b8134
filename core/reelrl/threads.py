"""This module maps a function over a thread pool, for work that is bound by decoders, hashing or the disk."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

from reelrl.types import ShowProgress, no_progress

_In = TypeVar("_In")
_Out = TypeVar("_Out")
MAX_WORKERS = 16


def in_threads(
    work: Callable[[_In], _Out],
    items: Iterable[_In],
    workers: int | None = None,
    task: str = "",
    show: ShowProgress = no_progress,
    total: int = 0,
) -> Iterator[_Out]:
    """Apply `work` to each item on a thread pool, and yield the results in order.

    Only a few items are prefetched, so memory stays flat. Progress is reported to `show` under the name `task`; `total`
    is needed only if `items` has no length.
    """
    workers = workers or min(MAX_WORKERS, os.cpu_count() or 1)
    total, done = len(items) if isinstance(items, Sized) else total, 0
    pool, running = ThreadPoolExecutor(workers), deque[Future[_Out]]()
    try:
        for future in chain((pool.submit(work, item) for item in items), [None]):
            if future:
                running.append(future)
            while len(running) > (4 * workers if future else 0):
                yield running.popleft().result()
                show(task, done := done + 1, total)
    finally:
        pool.shutdown(cancel_futures=True)
