"""The `reelrl preflight` command checks the settings, data and machine before a run."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from reelrl.cli.options import Arguments, AsJson, prepare_libraries, print_json
from reelrl.errors import ReelError

Nodes = Annotated[int, typer.Option(min=1, envvar="NNODES", help="Number of nodes in the planned run.")]
RanksPerNode = Annotated[int, typer.Option(min=1, envvar="NGPUS_PER_NODE", help="Number of ranks on each node.")]
Smoke = Annotated[
    bool, typer.Option("--smoke", help="Also run two steps with the model. This replaces a running server's weights.")
]
GpuMemory = Annotated[
    float | None, typer.Option(min=0.001, help="Plan for GPUs with this many GB each, also on a machine that has none.")
]
HostMemory = Annotated[float | None, typer.Option(min=0.001, help="Plan for nodes with this many GB of host memory.")]
PromptTokens = Annotated[
    int | None, typer.Option(min=1, help="Plan for prompts of this length, instead of the longest that is tried.")
]
Only = Annotated[list[str] | None, typer.Option(help="Run only this check, such as `memory`. It may be given again.")]
Warn = Annotated[bool, typer.Option("--warn", help="Exit with 0 if there are only warnings.")]


def preflight(
    arguments: Arguments = None,
    nodes: Nodes = 1,
    ranks: RanksPerNode = 1,
    gpu_memory: GpuMemory = None,
    host_memory: HostMemory = None,
    prompt_tokens: PromptTokens = None,
    only: Only = None,
    smoke: Smoke = False,
    warn: Warn = False,
    as_json: AsJson = False,
) -> None:
    """Check the settings, data, model and machine before a run.

    Example: reelrl preflight commands/base.yaml --ranks 2
    """
    from reelrl.cli.display import echo, is_main_process, progress

    found, statuses = [], Counter[str]()
    target = (gpu_memory and gpu_memory * 1e9, host_memory and host_memory * 1e9, prompt_tokens)
    with progress():
        for name, status, message, details in _checks(arguments or [], nodes, ranks, target, only or [], smoke):
            statuses[status] += 1
            found.append({"name": name, "ok": status == "ok" or (warn and status == "WARN"), "message": message})
            found[-1] |= {"details": details} if details else {}
            if is_main_process() and not as_json:
                echo(f"{status:<5}{name:<17}" + message.replace("\n", "\n" + " " * 22))
    passed = all(check["ok"] for check in found)
    bad_settings = not passed and [check["name"] for check in found] == ["settings"]
    if is_main_process() and as_json:
        print_json({"ok": passed, "checks": found} | ({"error": found[0]["message"]} if bad_settings else {}))
    elif is_main_process():
        print(f"{statuses['ok']} passed, {statuses['FAIL']} would stop a run, and {statuses['WARN']} would only warn.")
    if not passed:
        raise typer.Exit(2 if bad_settings else 1)


def _checks(
    arguments: list[str], nodes: int, ranks: int, target: tuple[Any, ...], only: list[str], smoke: bool
) -> Iterator[tuple[str, str, str, dict[str, Any] | None]]:
    """Run the checks, and yield the name, status, message and details of each."""
    from reelrl.config import load_settings
    from reelrl.distributed.layout import Launch

    try:
        settings = load_settings(arguments)
        prepare_libraries()
        launch = Launch.from_environment() if "RANK" in os.environ else Launch(0, nodes * ranks, 0, ranks)
    except ReelError as error:
        yield "settings", "FAIL", str(error), None
        return
    from reelrl.checks.preflight import preflight
    from reelrl.checks.preflight.planned_run import Target

    can_run = True
    for check in preflight(settings, launch, Target(*target), only):
        can_run &= not check.is_fatal
        yield check.name, check.status, check.message, check.details
    if smoke and not can_run:
        yield "smoke", "-", "not run; fix the failures above first", None
    elif smoke:
        from reelrl.jobs.smoke import smoke as smoke_test

        try:
            yield from ((check.name, check.status, check.message, check.details) for check in smoke_test(settings))
        except ReelError as error:
            yield "smoke", "FAIL", str(error), None
