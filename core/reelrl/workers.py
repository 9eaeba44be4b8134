"""Run calls in child processes, because only a process can be stopped at a deadline.

The children are started with `python -c`: `multiprocessing` would import the user's main script again, or fork
a process that holds CUDA and threads.
"""

import faulthandler
import importlib
import importlib.util
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from queue import LifoQueue
from typing import Any

from reelrl.errors import brief

START_TIMEOUT_S = 300.0  # for imports, which do not count against a call's time
ORPHAN_GRACE_S = 5.0


class CallFailed(Exception):
    """The call raised, ran out of time, or took its process down."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {brief(error)}"


def import_function(spec: str) -> Callable[..., Any]:
    """A user's function, from `module:name` or `file.py:name`. For a worker: it changes the import path."""
    location, _, name = spec.rpartition(":")
    if not location:
        raise ValueError("no function is named")
    if not location.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return getattr(importlib.import_module(location), name)
    path = Path(location).expanduser()
    sys.path.append(str(path.parent))  # for the modules beside it
    found = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return getattr(module, name)


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({theirs.fileno()})"
            # What a call prints goes to standard error, so that `--json` output stays clean.
            self.process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout_s: float) -> Any:
        try:
            self._connection.send((function, arguments, timeout_s))
            if not self._connection.poll(timeout_s):
                self.stop()
                raise CallFailed(f"timed out after {timeout_s:g} s")
            succeeded, result = self._connection.recv()
        except (EOFError, OSError) as error:
            self.stop()
            raise CallFailed(f"its process ended with status {self.process.returncode}") from error
        if not succeeded:
            raise CallFailed(result)
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


class WorkerPool:
    """At most `size` processes, started when first needed and replaced when they die. Safe to call from threads."""

    def __init__(self, size: int, warm_up: list[tuple[Callable[..., Any], tuple[Any, ...]]]) -> None:
        self._warm_up = warm_up
        self._closed = False
        self._running: set[_Worker] = set()
        self._idle: LifoQueue[_Worker | None] = LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout_s: float) -> Any:
        worker = self._idle.get()
        try:
            if self._closed:
                raise CallFailed("the run is stopping")
            if worker is None or worker.process.poll() is not None:
                self._running -= {worker}
                worker = _Worker()
                self._running.add(worker)
                for call in self._warm_up:
                    worker.call(*call, START_TIMEOUT_S)
            return worker.call(function, arguments, timeout_s)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._closed = True
        for worker in list(self._running):
            worker.stop()


def serve(descriptor: int) -> None:
    # A scheduler signals every process of a job. The trainer decides when to stop, and then closes the socket.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = Connection(descriptor)
    while True:
        try:
            function, arguments, timeout_s = connection.recv()
            # If the trainer is killed while the call hangs, this watchdog, which needs no GIL, ends the process.
            faulthandler.dump_traceback_later(timeout_s + ORPHAN_GRACE_S, exit=True)
            try:
                outcome = (True, function(*arguments))
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                is_ours = frame.filename.startswith((str(Path(__file__).parent), "<"))
                outcome = (False, describe(error) + ("" if is_ours else f", at {frame.filename}:{frame.lineno}"))
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()
            connection.send(outcome)
        except (EOFError, ConnectionError):
            return
