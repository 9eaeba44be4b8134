"""Show progress bars on a terminal, and plain lines in a log file."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from reelrl.errors import printable
from reelrl.masking import mask
from reelrl.types import ShowProgress, no_progress


def echo(*lines: str, sep: str = "\n") -> None:
    """Print on standard output. Use it for any text that may hold a part of the data, such as an id or a source."""
    print(printable(sep.join(lines)), flush=True)


def note(message: str) -> None:
    """Print a line on standard error."""
    # Looked up on each call: while a bar is shown, rich replaces the stream to keep lines above the bar.
    print(printable(message), file=sys.stderr, flush=True)


def is_main_process() -> bool:
    """Return whether this process prints results. Only rank 0 does, though every rank prints its own error."""
    return os.environ.get("RANK", "0") == "0"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = mask(record.getMessage())  # while a bar is shown, rich wraps lines before the stream masks them
        note(f"warning: {message}" if record.levelno >= logging.WARNING else message)


@contextmanager
def progress() -> Iterator[ShowProgress]:
    """Send reelrl's log to standard error, and yield a callback that draws progress bars on a terminal."""
    log, handler = logging.getLogger("reelrl"), _StderrHandler()
    log.setLevel(logging.INFO)
    handler.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    log.addHandler(handler)
    try:
        with _bars() if sys.stderr.isatty() and is_main_process() else nullcontext(no_progress) as show:
            yield show
    finally:
        log.removeHandler(handler)


@contextmanager
def _bars() -> Iterator[ShowProgress]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = ("{task.description:<10}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    bars = Progress(*columns, console=console, transient=True, refresh_per_second=2, speed_estimate_period=3600)
    tasks: dict[str, TaskID] = {}

    def show(task: str, done: int, total: int) -> None:
        if done >= total:
            if task in tasks:
                bars.remove_task(tasks.pop(task))
            return
        bars.start()
        if task not in tasks:
            tasks[task] = bars.add_task(task, total=total, completed=done)
        bars.update(tasks[task], completed=done)

    try:
        yield show
    finally:
        bars.stop()
