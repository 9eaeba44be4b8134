"""What the user sees: bars on a terminal, plain lines in a log, and the table at the end."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from reelrl.types import ShowProgress

ACCURACY = "val/accuracy"


def note(message: str) -> None:
    # Looked up on each call: while a bar is shown, rich replaces the stream to keep lines above the bar.
    print(message, file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"warning: {record.getMessage()}" if record.levelno >= logging.WARNING else record.getMessage())


@contextmanager
def progress() -> Iterator[ShowProgress]:
    """Send the log to standard error, under it a bar for each task if that is a terminal."""
    console = Console(stderr=True)
    columns = ("{task.description:<10}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    bars = Progress(*columns, console=console, transient=True, refresh_per_second=2, speed_estimate_period=3600)
    tasks: dict[str, TaskID] = {}

    def show(task: str, done: int, total: int) -> None:
        if not console.is_terminal:
            return
        if done >= total and task not in tasks:
            return
        bars.start()
        if task not in tasks:
            tasks[task] = bars.add_task(task, total=total, completed=done)
        bars.update(tasks[task], completed=done)
        if done >= total:
            bars.remove_task(tasks.pop(task))

    log, handler = logging.getLogger("reelrl"), _Notes()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield show
    finally:
        log.removeHandler(handler)
        if console.is_terminal:
            bars.stop()


def print_run(history: list[dict[str, Any]], folder: Path) -> None:
    if validated := [line for line in history if line.get(ACCURACY) is not None]:
        print_accuracy(validated[:1] + validated[1:][-1:])
    print(f"Finished at step {history[-1]['step']}. The run is in {folder}")


def print_accuracy(lines: list[dict[str, Any]]) -> None:
    """One validation's accuracy, or two with the change between them."""
    compared = len(lines) == 2
    table = Table("held-out accuracy", box=box.SIMPLE_HEAD)
    for label, line in zip(("before, ", "after, ") if compared else ("",), lines, strict=True):
        table.add_column(f"{label}step {line['step']}", justify="right")
    if compared:
        table.add_column("change", justify="right")
    for key in sorted((key for key in lines[-1] if key.startswith(ACCURACY)), key=lambda key: ("/source/" in key, key)):
        values = [line.get(key) for line in lines]
        known = [value for value in values if value is not None]
        change = [f"{known[1] - known[0]:+.3f}"] if len(known) == 2 else []
        name = key.removeprefix(ACCURACY).replace("/source/", "source ", 1).removeprefix("/") or "all"
        table.add_row(Text(name), *("-" if value is None else f"{value:.3f}" for value in values), *change)
    Console().print(table)
