"""The `reelrl preflight` command checks the settings, data and machine before a run."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import typer

from reelrl.cli.options import Arguments, AsJson, prepare_libraries, print_json
from reelrl.errors import ReelError

Nodes = Annotated[int, typer.Option(min=1, envvar="NNODES", help="Number of nodes in the planned run.")]
RanksPerNode = Annotated[int, typer.Option(min=1, envvar="NGPUS_PER_NODE", help="Number of ranks on each node.")]
Smoke = Annotated[
    bool, typer.Option("--smoke", help="Also run two steps with the model. This replaces a running server's weights.")
]
Warn = Annotated[bool, typer.Option("--warn", help="Exit with 0 if there are only warnings.")]


def preflight(
    arguments: Arguments = None,
    nodes: Nodes = 1,
    ranks: RanksPerNode = 1,
    smoke: Smoke = False,
    warn: Warn = False,
    as_json: AsJson = False,
) -> None:
    """Check the settings, data, model and machine before a run.

    Example: reelrl preflight commands/base.yaml --ranks 2
    """
    from reelrl.cli.display import echo, is_main_process, progress

    found, statuses = [], Counter[str]()
    with progress():
        for name, status, message in _checks(arguments or [], nodes, ranks, smoke):
            statuses[status] += 1
            found.append({"name": name, "ok": status == "ok" or (warn and status == "WARN"), "message": message})
            if is_main_process() and not as_json:
                echo(f"{status:<5}{name:<17}{message}")
    passed = all(check["ok"] for check in found)
    bad_settings = not passed and len(found) == 1
    if is_main_process() and as_json:
        print_json({"ok": passed, "checks": found} | ({"error": found[0]["message"]} if bad_settings else {}))
    elif is_main_process():
        print(f"{statuses['ok']} passed, {statuses['FAIL']} would stop a run, and {statuses['WARN']} would only warn.")
    if not passed:
        raise typer.Exit(2 if bad_settings else 1)


def _checks(arguments: list[str], nodes: int, ranks: int, smoke: bool) -> Iterator[tuple[str, str, str]]:
    """Run the checks, and yield the name, status and message of each."""
    from reelrl.config import load_settings
    from reelrl.distributed.layout import Launch

    try:
        settings = load_settings(arguments)
        prepare_libraries()
        launch = Launch.from_environment() if "RANK" in os.environ else Launch(0, nodes * ranks, 0, ranks)
    except ReelError as error:
        yield "settings", "FAIL", str(error)
        return
    from reelrl.checks.preflight import preflight

    can_run = True
    for check in preflight(settings, launch):
        can_run &= not check.is_fatal
        yield check.name, check.status, check.message
    if smoke and not can_run:
        yield "smoke", "-", "not run; fix the failures above first"
    elif smoke:
        from reelrl.jobs.smoke import smoke as smoke_test

        try:
            yield from ((check.name, check.status, check.message) for check in smoke_test(settings))
        except ReelError as error:
            yield "smoke", "FAIL", str(error)
