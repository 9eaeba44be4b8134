"""Run coroutines on a background event loop, while the calling thread does their heavy work."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

from anyio.from_thread import start_blocking_portal

from reelrl.errors import Interrupted

_T = TypeVar("_T")


class EventLoop:
    """An EventLoop runs episodes and HTTP requests on a thread of its own.

    The thread that calls `run` meanwhile executes whatever the coroutines pass to `compute`. So the loop is never
    blocked by the model, torch keeps to one thread with one CUDA device and one pool of CPU threads, and a signal
    handler can raise in the calling thread at any moment.
    """

    def __init__(self, stack: ExitStack) -> None:
        self._portal = stack.enter_context(start_blocking_portal())
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._interruptible: threading.Thread | None = None
        self._is_interrupted = False

    def run(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        """Return the coroutine's result. If this thread is interrupted, the coroutine is cancelled."""
        abandoned = Future[None]()  # made first, since a signal can come before `start_task_soon` has returned
        try:
            task = self._portal.start_task_soon(_await_until, coroutine, abandoned)
            task.add_done_callback(lambda _: self._jobs.put(None))
            while not task.done():
                self.raise_if_interrupted()
                if job := self._jobs.get():
                    _execute(*job)
            return task.result()
        finally:
            abandoned.set_result(None)

    def run_all(self, coroutines: Iterable[Awaitable[_T]]) -> list[_T]:
        """Run the coroutines concurrently, and return their results in order."""
        return self.run(gather(coroutines))

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let `interrupt` stop this thread inside the block. It is for a background thread, which gets no signals."""
        self._interruptible = threading.current_thread()
        try:
            self.raise_if_interrupted()
            yield
        finally:
            self._interruptible = None

    def interrupt(self) -> None:
        """Make `run` raise Interrupted in every `interruptible` block from now on."""
        self._is_interrupted = True
        self._jobs.put(None)

    def raise_if_interrupted(self) -> None:
        """Raise Interrupted if this thread has to stop. Long work that is passed to `compute` calls this."""
        if self._is_interrupted and threading.current_thread() is self._interruptible:
            raise Interrupted(signal.SIGTERM)

    async def compute(self, work: Callable[[], _T]) -> _T:
        """Execute `work` on the thread that called `run`."""
        result = Future[_T]()
        self._jobs.put((result, work))
        return await asyncio.wrap_future(result)


async def _await_until(awaitable: Awaitable[_T], abandoned: Future[None]) -> _T:
    task = asyncio.ensure_future(awaitable)
    asyncio.wrap_future(abandoned).add_done_callback(lambda _: task.cancel())
    return await task


def _execute(result: Future[Any], work: Callable[[], Any]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(work())
        except Interrupted:
            raise
        except Exception as error:
            result.set_exception(error)


async def gather(awaitables: Iterable[Awaitable[_T]]) -> list[_T]:
    """Await all at once, and return their results in order. The first error cancels the rest, and is raised as is."""

    async def wait(awaitable: Awaitable[_T]) -> _T:
        return await awaitable

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(wait(awaitable)) for awaitable in awaitables]
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first  # outside the handler, so that the group does not become its context
