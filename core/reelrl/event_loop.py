"""Run coroutines on a background event loop, while the calling thread does their heavy work."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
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

    def run(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        """Return the coroutine's result. If this thread is interrupted, the coroutine is cancelled."""
        jobs = self._jobs = SimpleQueue()
        task = self._portal.start_task_soon(lambda: coroutine)
        task.add_done_callback(lambda _: jobs.put(None))
        try:
            while job := jobs.get():
                _execute(*job)
            return task.result()
        finally:
            task.cancel()

    def run_all(self, coroutines: Iterable[Awaitable[_T]]) -> list[_T]:
        """Run the coroutines concurrently, and return their results in order."""
        return self.run(gather(coroutines))

    async def compute(self, work: Callable[[], _T]) -> _T:
        """Execute `work` on the thread that called `run`."""
        result = Future[_T]()
        self._jobs.put((result, work))
        return await asyncio.wrap_future(result)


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
        raise first from first.__cause__
    return [task.result() for task in tasks]
