"""This package is the command line. Each command imports heavy libraries only when it runs."""

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from reelrl.cli import (
    data,
    demo,
    engines,
    environments,
    evidence,
    fixes,
    launch_scripts,
    monitor,
    preflight,
    release,
    score,
    tasks,
    train,
    try_out,
)
from reelrl.cli.display import note
from reelrl.errors import DISK_FULL, PRINTED_ERRORS, Interrupted, ReelError, brief, print_json_error
from reelrl.masking import mask_standard_streams
from reelrl.release.apply_fixes import Refused, escape_unprintable

app = typer.Typer(
    help="Reinforcement learning for vision-language models on mixed image and video data.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib import metadata

        print(f"reelrl {metadata.version('reelrl')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that come before a command."""


app.command()(demo.demo)
app.command()(preflight.preflight)
app.command("try")(try_out.try_out)
app.command()(train.train)
app.command()(monitor.status)
app.command()(monitor.watch)
app.command()(train.sft)
app.command()(train.export)
app.command("eval")(train.evaluate)
app.command()(score.score)
app.command()(engines.serve)
app.command()(engines.receive)
app.command("serve-env")(environments.serve_env)
app.command("from-verl")(launch_scripts.from_verl)
app.command("from-easyr1")(launch_scripts.from_easyr1)
app.command()(evidence.verdict)
app.command()(evidence.report)
app.command()(evidence.bundle)
app.command()(evidence.reproduce)
app.command()(evidence.backfill)
_GROUPS = {"data": data.app, "tasks": tasks.app, "release": release.app, "fixes": fixes.app}
for name, group in _GROUPS.items():
    app.add_typer(group, name=name)
for group in (app, *_GROUPS.values()):
    for command in group.registered_commands:  # without a short help, a list cuts the summary off at one line
        command.short_help = (command.callback.__doc__ or "").partition("\n")[0]


def main() -> None:
    """Run the command line, and print an expected error as one message with its exit code."""
    escape_unprintable()
    mask_standard_streams()
    try:
        app(prog_name="reelrl")
    except ReelError as error:
        _fail(" ".join(str(error).splitlines()), error.exit_code, "" if isinstance(error, Interrupted) else "error: ")
    except Refused as error:  # it lists the files, one to a line
        _fail(str(error), error.exit_code)
    except OSError as error:
        _fail(" ".join(_explain_os_error(error).splitlines()), 1)
    except SystemExit as stop:
        if stop.code and (message := _explain_exit(stop)):
            print_json_error(message)
            if option := re.match(r"No such option: --(\w+\.[\w.]+)", message):
                note(f"A setting takes no dashes: write {option[1]}=VALUE.")
        raise
    except Exception as error:  # a bug, so its traceback follows
        print_json_error(f"{type(error).__name__}: {brief(error)}")
        raise


def _fail(message: str, exit_code: int, prefix: str = "error: ") -> None:
    print_json_error(message)
    if _is_first_to_print(message):
        note(prefix + message)
    sys.exit(exit_code)


def _is_first_to_print(message: str) -> bool:
    """Return False if another rank on this node has the same error, which it then prints for all."""
    if folder := os.environ.get(PRINTED_ERRORS):
        try:
            Path(folder, hashlib.sha256(message.encode(errors="replace")).hexdigest()).mkdir()
        except OSError as error:
            return not isinstance(error, FileExistsError)
    return True


def _explain_os_error(error: OSError) -> str:
    reason = error.strerror or brief(error)
    if error.errno not in DISK_FULL:
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{reason}; check the path, its permissions and the free space"
    if path := error.filename2 or error.filename:  # a failed copy names its source first
        return f"can't write {path} ({reason}); free some space there, and run this again"
    temporary = os.environ.get("TMPDIR", "/tmp")
    return f"{reason}; free some space in the temporary folder {temporary} (TMPDIR), or where the output goes"


def _explain_exit(stop: SystemExit) -> str | None:
    """Return why typer or a user's code exited, or None if a command exited after it printed its own result."""
    cause = stop.__context__
    if isinstance(cause, typer.Exit):
        return "stopped by Ctrl-C" if isinstance(cause.__context__, KeyboardInterrupt) else None
    if isinstance(cause, typer.Abort):
        return "stopped at a question that was not answered"
    if cause and hasattr(cause, "format_message"):  # a usage error, whose class typer does not export
        return str(cause.format_message())
    return stop.code if isinstance(stop.code, str) else f"exited with {stop.code}"
