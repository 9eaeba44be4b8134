"""Run calls in child processes, because only a process can be stopped at a deadline.

The children are started with `python -c`: `multiprocessing` would import the user's main script again, or fork
a process that holds CUDA and threads.
"""

import asyncio
import faulthandler
import inspect
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from queue import LifoQueue
from time import monotonic
from typing import Any
from weakref import WeakSet

from reelrl.errors import brief
from reelrl.user_code import describe_failure, passed
from reelrl.user_code.imports import pin_sources

START_TIMEOUT_S = 300.0  # for imports, which do not count against a call's time
ORPHAN_GRACE_S = 5.0


class CallFailed(Exception):
    """The call raised, ran out of time, or took its process down."""


class OutOfTime(CallFailed):
    """The call exceeded its total timeout."""


def describe(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    return f"{type(error).__name__}: {brief(error)}"


class _Worker:
    """A worker is one child process, which runs one pickled call at a time."""

    def __init__(self, variables: dict[str, str], user_code: Callable[[str], passed.ForWorker]) -> None:
        self._user_code = user_code
        ours, theirs = socket.socketpair()
        with theirs:
            code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({theirs.fileno()})"
            # What a call prints goes to standard error, so that `--json` output stays clean.
            self.process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=os.environ | variables,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())

    def call(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout_s: float, stall_s: float = math.inf
    ) -> Any:
        """Run the function in the process. The call fails after `timeout_s`, or `stall_s` without a heartbeat."""
        try:
            self._connection.send((function, arguments, min(timeout_s, stall_s)))
            succeeded, result = self._receive(timeout_s, stall_s)
        except BaseException as error:  # after Ctrl-C too, or the next call would get this one's result
            self.stop()
            if isinstance(error, EOFError | OSError):
                raise CallFailed(f"its process ended with status {self.process.returncode}") from error
            raise
        if not succeeded:
            raise CallFailed(result)
        return result

    def _receive(self, timeout_s: float, stall_s: float) -> tuple[bool, Any]:
        """Wait for the result in short polls, so that a pause of the whole job counts as one poll at most."""
        left_s, until_stall_s = timeout_s, stall_s
        while left_s > 0:
            if until_stall_s <= 0:
                raise CallFailed(f"it hung for {stall_s:g} s")
            started, poll_s = monotonic(), min(0.25, left_s, until_stall_s)
            has_message = self._connection.poll(poll_s)
            message = self._connection.recv() if has_message else None
            if isinstance(message, str):  # the name of one of the user's functions
                self._connection.send(self._user_code(message))
            elif message is not None:
                return message
            left_s -= min(poll_s, monotonic() - started)
            until_stall_s = stall_s if has_message else until_stall_s - poll_s
        raise OutOfTime(f"timed out after {timeout_s:g} s")

    def stop(self) -> None:
        """Kill the process and its process group, and wait for it to exit."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with whatever it started
        self.process.wait()


class WorkerPool:
    """A WorkerPool runs calls in at most `size` processes, and is safe to use from several threads.

    A process starts when it is first needed, and is replaced if it dies. Each new process first runs the calls in
    `warm_up`, and has `variables` added to its environment.
    """

    def __init__(
        self,
        size: int,
        warm_up: list[tuple[Callable[..., Any], tuple[Any, ...]]],
        variables: dict[str, str] | None = None,
    ) -> None:
        self._warm_up, self._variables = warm_up, variables or {}
        self._user_code = cache(passed.for_worker)  # a worker that starts late must run what the first one did
        self._closed = False
        self._running: set[_Worker] = set()
        self._idle: LifoQueue[_Worker | None] = LifoQueue()
        for _ in range(size):
            self._idle.put(None)
        _pools.add(self)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout_s: float) -> Any:
        """Run the function in an idle worker, and return its result or raise CallFailed."""
        with self.worker() as worker:
            return worker.call(function, arguments, timeout_s)

    @contextmanager
    def worker(self) -> Iterator[_Worker]:
        """Wait for an idle worker, starting it if necessary, and reserve it for the block."""
        worker = self._idle.get()
        try:
            if self._closed:
                raise CallFailed("the run is stopping")
            if worker is None or worker.process.poll() is not None:
                self._running -= {worker}
                worker = _Worker(self._variables, self._user_code)
                self._running.add(worker)
                for call in self._warm_up:
                    worker.call(*call, START_TIMEOUT_S)
            yield worker
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        """Kill every worker. Calls that are running, and all later ones, raise CallFailed."""
        self._closed = True
        for worker in list(self._running):
            worker.stop()


_pools: WeakSet[WorkerPool] = WeakSet()


def stop_idle_workers() -> None:
    """End the processes that wait in any pool, such as the video decoders'. A later call starts new ones."""
    for pool in list(_pools):
        with pool._idle.mutex:
            for worker in filter(None, pool._idle.queue):
                worker.stop()


class _Heartbeat:
    """Inside a worker, this sends the heartbeats of the running call, and exits if the call outlives its parent."""

    def __init__(self) -> None:
        self._lock, self._connection, self._timeout_s, self._last = threading.Lock(), None, 0.0, 0.0

    @contextmanager
    def watching(self, connection: Any, timeout_s: float) -> Iterator[None]:
        """Send heartbeats on the connection, and keep the watchdog armed, while the block runs."""
        self._connection, self._timeout_s = connection, timeout_s
        self._reset_watchdog()
        yield
        with self._lock:
            self._connection = None
            faulthandler.cancel_dump_traceback_later()

    def beat(self) -> None:
        """Send a heartbeat and reset the watchdog, at most 20 times in each timeout period."""
        with self._lock:
            if self._connection is not None and monotonic() > self._last + self._timeout_s / 20:
                self._reset_watchdog()
                try:
                    self._connection.send(None)
                except OSError:  # the trainer is gone
                    os._exit(1)

    def _reset_watchdog(self) -> None:
        # If the trainer is killed while the call hangs, this watchdog, which needs no GIL, ends the process.
        faulthandler.dump_traceback_later(self._timeout_s + ORPHAN_GRACE_S, exit=True)
        self._last = monotonic()


_heartbeat = _Heartbeat()
heartbeat = _heartbeat.beat  # reports that a call is making progress; outside a worker it does nothing

_runner = asyncio.Runner()


def run_async(result: Any) -> Any:
    """Return a function's result, awaited if it is a coroutine.

    One event loop serves a worker for its whole life, since a client keeps its connections on the loop that made them.
    """
    return _runner.run(result) if inspect.iscoroutine(result) else result


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[bool, Any]:
    """Return (True, the result), or (False, the error's text) with the line of user code that raised it."""
    try:
        return True, function(*arguments)
    except Exception as error:
        return False, describe_failure(error)


def _outlive_sigterm() -> None:
    """Leave it to the trainer to stop this worker, since a scheduler signals every process of a job.

    What a call starts must still obey SIGTERM. A handler, unlike SIG_IGN, is reset when a child runs a program, and a
    child that only forks, as `multiprocessing` does, resets it here. The signal waits while the fork is under way.
    """

    def obey() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, {signal.SIGTERM})
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, {signal.SIGTERM})
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    signal.siginterrupt(signal.SIGTERM, False)  # a decoder's read goes on, and does not fail with EINTR
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=obey)


def serve(descriptor: int) -> None:
    """Run a worker's main loop: receive a call on the socket, run it, and send back the outcome."""
    _outlive_sigterm()
    _runner.get_loop()  # a module may take the current loop when it is imported
    connection = Connection(descriptor)

    def ask_trainer(spec: str) -> Any:
        connection.send(spec)
        return connection.recv()

    passed.ask_trainer = ask_trainer
    pin_sources()
    while True:
        try:
            function, arguments, timeout_s = connection.recv()
            with _heartbeat.watching(connection, timeout_s):
                outcome = _outcome(function, arguments)
            sys.stdout.flush()
            connection.send(outcome)
        except (EOFError, ConnectionError):
            return
