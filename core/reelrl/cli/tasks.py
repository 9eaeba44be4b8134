"""`reelrl tasks` works with Harbor tasks."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from reelrl.cli.display import echo, progress
from reelrl.cli.options import Arguments, AsJson, print_json
from reelrl.errors import count

app = typer.Typer(help="Check Harbor tasks.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def check(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A task, a folder of tasks, or an index of them.")],
    arguments: Arguments = None,
    keep: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Keep the trials and their logs here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check that each task's solution scores, and that doing nothing does not.

    Example: reelrl tasks check examples/harbor/tasks
    """
    from reelrl.checks.tasks import check_tasks
    from reelrl.config import load_settings

    settings = load_settings(arguments or [])
    with progress() as show, TemporaryDirectory(prefix="trials-", ignore_cleanup_errors=True) as scratch:
        found = check_tasks(path, settings, keep or Path(scratch), show)
    if as_json:
        print_json(asdict(found))
    else:
        for kind, entries in (("note", found.notes), ("problem", found.problems)):
            by_message = defaultdict(list)
            for entry in entries:
                by_message[entry["message"]].append(entry["task"])
            for message, (task, *others) in by_message.items():
                shown = (
                    [f"{task} and {count(len(others), 'other task')}"] if others and kind == "note" else [task, *others]
                )
                echo(*(f"{kind}: {name}: {message}" for name in shown))
        hint = "; --keep FOLDER keeps the trials' logs" if found.problems and not keep else ""
        echo(f"{count(found.tasks, 'task')}, {count(len(found.problems), 'problem')}{hint}")
    raise typer.Exit(int(bool(found.problems)))
