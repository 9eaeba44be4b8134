"""The processes that decode video. A decoder that hangs holds the GIL, so that only SIGKILL can stop it."""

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

SIZE = max(2, min(MAX_WORKERS, os.cpu_count() or 1))
free_worker = threading.BoundedSemaphore(SIZE)  # held around calls, so that none waits on its own deadline


def _warm_up() -> None:
    import reelrl.media.load  # noqa: F401

    with Path(os.devnull).open("w") as nowhere:  # decoders print there whatever they find
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)


# OpenBLAS would set memory aside for each core, and that counts against the cap.
_pool = WorkerPool(SIZE, [(_warm_up, ())], {"OPENBLAS_NUM_THREADS": "1"})
atexit.register(_pool.close)


def call(
    function: Callable[..., Any], arguments: tuple[Any, ...], settings: VideoSettings, timeout_s: float, stall_s: float
) -> tuple[Any, float]:
    """(The result, its InputError, or a CallFailed; the seconds that it took, without a worker's start)."""
    try:
        with _pool.worker() as worker:
            started = monotonic()
            try:
                outcome = worker.call(
                    _capped, (function, arguments, settings.memory_mb, Path.cwd()), timeout_s, stall_s
                )
            except CallFailed as error:
                outcome = error
            return outcome, monotonic() - started
    except CallFailed as error:
        raise ReelError(f"no process to decode videos could be started ({error}); check the free memory") from error


def _capped(function: Callable[..., Any], arguments: tuple[Any, ...], memory_mb: int, folder: Path) -> Any:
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
