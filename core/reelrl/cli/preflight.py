"""`reelrl preflight`"""

import os
from collections.abc import Iterator
from typing import Annotated

import typer

from reelrl.cli.options import Arguments, AsJson, prepare_libraries, print_json
from reelrl.errors import ReelError

Nodes = Annotated[int, typer.Option(min=1, envvar="NNODES", help="Nodes that the run is to have.")]
RanksANode = Annotated[int, typer.Option(min=1, envvar="NGPUS_PER_NODE", help="Ranks that it is to have on each.")]
Smoke = Annotated[bool, typer.Option("--smoke", help="Also load the model, and test two steps against the plain path.")]


def preflight(
    arguments: Arguments = None, nodes: Nodes = 1, ranks: RanksANode = 1, smoke: Smoke = False, as_json: AsJson = False
) -> None:
    """Check all that can be checked before a run, and change nothing.

    Example: reelrl preflight commands/base.yaml --ranks 2
    """
    from reelrl.cli.display import progress, speaks

    found = []
    with progress():
        for name, ok, message in _checks(arguments or [], nodes, ranks, smoke):
            found.append({"name": name, "ok": ok, "message": message})
            if speaks() and not as_json:
                print(f"{'ok' if ok else 'FAIL':<5}{name:<17}{message}", flush=True)
    passed = all(check["ok"] for check in found)
    if speaks() and as_json:
        print_json({"ok": passed, "checks": found})
    if not passed:
        raise typer.Exit(2 if len(found) == 1 else 1)


def _checks(arguments: list[str], nodes: int, ranks: int, smoke: bool) -> Iterator[tuple[str, bool, str]]:
    from reelrl.config import load_settings
    from reelrl.parallel.layout import Launch

    try:
        settings = load_settings(arguments)
        prepare_libraries()
        launch = Launch.from_environment() if "RANK" in os.environ else Launch(0, nodes * ranks, 0, ranks)
    except ReelError as error:
        yield "settings", False, str(error)
        return
    from reelrl.train.preflight import preflight

    can_run = True
    for check in preflight(settings, launch):
        can_run &= not check.stops_a_run
        yield check.name, check.ok, check.message
    if smoke and not can_run:
        yield "smoke", False, "not run; mend the failures above first"
    elif smoke:
        from reelrl.train.preflight.smoke import smoke as two_steps

        try:
            yield from ((check.name, check.ok, check.message) for check in two_steps(settings))
        except ReelError as error:
            yield "smoke", False, str(error)
