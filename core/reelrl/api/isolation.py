"""Run a job inside the caller's process, and leave that process as it was found."""

import gc
import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TypeVar

from reelrl.api.layers import Functions
from reelrl.cli.display import note, progress
from reelrl.cli.options import prepare_torch
from reelrl.errors import InputError, Interrupted, ReelError
from reelrl.masking import mask
from reelrl.types import ShowProgress, no_progress
from reelrl.user_code.imports import pinned_sources
from reelrl.user_code.passed import providing
from reelrl.workers import stop_idle_workers

_T = TypeVar("_T")


def run_isolated(job: Callable[[ShowProgress], _T], functions: Functions) -> _T:
    """Call the job with a progress callback, and restore the process. A signal raises what Python itself would."""
    log = logging.getLogger("reelrl")
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(log.setLevel, log.level)
        stack.callback(stop_idle_workers)
        prepare_torch()
        stack.enter_context(_restoring_torch())
        stack.enter_context(pinned_sources())
        stack.enter_context(providing(functions.by_spec, functions.pickles))
        try:
            # Where the caller has set up logging, its handlers show the run's lines.
            with nullcontext(no_progress) if log.hasHandlers() else progress() as show:
                return job(show)
        except (ReelError, KeyboardInterrupt) as error:
            failure = _without_frames(error)
    raise failure


def _without_frames(error: ReelError | KeyboardInterrupt) -> BaseException:
    """Return a new exception in this one's place. A notebook keeps the last traceback, and with it the whole model."""
    message = mask(str(error))
    if isinstance(error, Interrupted) and error.signal_number != signal.SIGINT:
        note(message)
        return SystemExit(error.exit_code)
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return KeyboardInterrupt(message)
    return (InputError if isinstance(error, InputError) else ReelError)(message)


def _restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]


@contextmanager
def _restoring_torch() -> Iterator[None]:
    """Restore torch's random state, deterministic mode and process group, and give back the job's memory."""
    import torch
    import torch.distributed as dist
    import torch.utils.deterministic as deterministic

    mode, fills = torch.get_deterministic_debug_mode(), deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    had_group = dist.is_initialized()
    try:
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices), torch.enable_grad():
            yield
        if dist.is_initialized() and not had_group:  # after a failure, which a command leaves to its exit
            dist.destroy_process_group()
    finally:
        torch.set_deterministic_debug_mode(mode)
        deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
        gc.collect()  # a model's modules refer to each other
        torch.cuda.empty_cache()
