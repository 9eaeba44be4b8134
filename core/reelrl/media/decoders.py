"""Run video decoders in worker processes. A hung decoder holds the GIL, so only SIGKILL can stop it."""

import atexit
import os
import resource
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from reelrl.config.schema import VideoSettings
from reelrl.errors import InputError, ReelError
from reelrl.threads import MAX_WORKERS
from reelrl.workers import CallFailed, WorkerPool

POOL_SIZE = max(2, min(MAX_WORKERS, os.cpu_count() or 1))
worker_slots = threading.BoundedSemaphore(POOL_SIZE)  # held around calls, so queueing doesn't count against a deadline


def _warm_up() -> None:
    """Silence a new worker. Unpickling this function imports the package, so no call's deadline pays for that."""
    with Path(os.devnull).open("w") as devnull:  # FFmpeg and decord print their own diagnostics
        os.dup2(devnull.fileno(), 1)
        os.dup2(devnull.fileno(), 2)


# OpenBLAS would set memory aside for each core, and that counts against the cap.
_pool = WorkerPool(POOL_SIZE, [(_warm_up, ())], {"OPENBLAS_NUM_THREADS": "1"})
atexit.register(_pool.close)


def call(
    function: Callable[..., Any], arguments: tuple[Any, ...], settings: VideoSettings, timeout_s: float, stall_s: float
) -> tuple[Any, float]:
    """Run a function in a worker, and return (outcome, seconds taken, not counting the worker's start-up).

    The outcome is the function's result, the InputError that it raised, or CallFailed if it crashed or timed out.
    """
    try:
        with _pool.worker() as worker:
            started = monotonic()
            try:
                outcome = worker.call(
                    _call_with_memory_limit, (function, arguments, settings.memory_mb, Path.cwd()), timeout_s, stall_s
                )
            except CallFailed as error:
                outcome = error
            return outcome, monotonic() - started
    except CallFailed as error:
        raise ReelError(f"no process to decode videos could be started ({error}); check the free memory") from error


def _call_with_memory_limit(
    function: Callable[..., Any], arguments: tuple[Any, ...], memory_mb: int, folder: Path
) -> Any:
    """Call a function in the worker, under a memory limit and in the caller's working directory."""
    os.chdir(folder)
    _, hard = limits = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(ValueError):  # the user's own limit is lower
        resource.setrlimit(resource.RLIMIT_DATA, (memory_mb << 20, hard))
    try:
        return function(*arguments)
    except InputError as error:
        return error
    except MemoryError:
        return CallFailed("it needs over data.video.memory_mb")
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
