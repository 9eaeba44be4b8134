"""Print the accuracy table at the end of a run or an evaluation."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from reelrl.errors import printable
from reelrl.runs.folder import ACCURACY


def print_run(history: list[dict[str, Any]], folder: Path) -> None:
    """Print the accuracy at the first and last validation, and the run's folder."""
    if validated := [line for line in history if line.get(ACCURACY) is not None]:
        print_accuracy(validated[:1] + validated[1:][-1:])
    print(f"Finished at step {history[-1]['step']}. The run is in {folder}")


def print_accuracy(lines: list[dict[str, Any]]) -> None:
    """Print the accuracy of one validation, or of two with the change between them."""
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
        table.add_row(Text(printable(name)), *("-" if value is None else f"{value:.3f}" for value in values), *change)
    Console().print(table)
