"""The commands `status` and `watch` show a run while it trains."""

import os
import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from reelrl.cli.display import echo, note
from reelrl.cli.options import AsJson, print_json

WATCH_PORT = 8765


def status(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")], as_json: AsJson = False
) -> None:
    """Print a run's state, step and time left, and why it may not be learning.

    Example: reelrl status runs/reelrl/demo
    """
    from reelrl.monitor.status import open_run, read_status

    found = read_status(open_run(run))
    if as_json:
        print_json(asdict(found))
        return
    echo(f"{run}: {found.state}, {found.progress}", *filter(None, [found.reason, found.timing]))
    if found.state == "dead":
        echo("Its process is gone. The command that started it resumes it.")
    echo(*[f"finding {finding.id}: {finding.message}" for finding in found.findings] or [found.all_clear])
    for remark in found.notes:
        note(f"warning: {remark}")


def watch(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="The runs' folders.")],
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1, or 0 for a free one.")
    ] = WATCH_PORT,
) -> None:
    """Serve a page on this machine with the runs' curves, findings and episodes. It updates itself.

    Example: reelrl watch runs/reelrl/1_dense runs/reelrl/2_powersgd
    """
    os.environ["HF_HUB_OFFLINE"] = "1"  # the pictures of a data set on the Hub come from the cache alone
    from reelrl.listening import http_address, listen
    from reelrl.monitor.watch.app import make_app, serve

    app = make_app(runs)
    with listen("127.0.0.1", port, "give another --port, or 0 for a free one") as listener:
        print(http_address(*listener.getsockname()), flush=True)
        note("Ctrl-C stops the page, and not the runs.")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with suppress(KeyboardInterrupt):
            serve(app, listener)
