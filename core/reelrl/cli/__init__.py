"""This package is the command line. Each command imports heavy libraries only when it runs."""

import sys
from typing import Annotated

import typer

from reelrl.cli import data, engines, environments, evidence, fixes, preflight, release, score, train, verl
from reelrl.cli.display import note
from reelrl.errors import Interrupted, ReelError, brief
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


app.command()(train.demo)
app.command()(preflight.preflight)
app.command()(train.train)
app.command()(train.sft)
app.command()(train.export)
app.command("eval")(train.evaluate)
app.command()(score.score)
app.command()(engines.serve)
app.command("serve-env")(environments.serve_env)
app.command("from-verl")(verl.from_verl)
app.command()(evidence.verdict)
app.command()(evidence.report)
app.command()(evidence.bundle)
app.command()(evidence.reproduce)
app.command()(evidence.backfill)
_GROUPS = {"data": data.app, "release": release.app, "fixes": fixes.app}
for name, group in _GROUPS.items():
    app.add_typer(group, name=name)
for group in (app, *_GROUPS.values()):
    for command in group.registered_commands:  # without a short help, a list cuts the summary off at one line
        command.short_help = (command.callback.__doc__ or "").partition("\n")[0]


def main() -> None:
    """Run the command line, and print an expected error as one message with its exit code."""
    escape_unprintable()
    try:
        app(prog_name="reelrl")
    except ReelError as error:
        _fail(str(error) if isinstance(error, Interrupted) else f"error: {error}", error.exit_code)
    except Refused as error:  # it lists the files, one to a line
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        _fail(f"error: {where}{error.strerror or brief(error)}; check the path, its permissions and the free space", 1)


def _fail(message: str, exit_code: int) -> None:
    note(" ".join(message.splitlines()))
    sys.exit(exit_code)
