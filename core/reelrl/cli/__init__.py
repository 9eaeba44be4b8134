"""The command line. Commands stay thin, and import what is heavy only when they run."""

import sys

import typer

from reelrl.cli import data, train
from reelrl.errors import Interrupted, ReelError, brief

app = typer.Typer(
    help="Reinforcement learning for vision-language models on mixed image and video data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train.demo)
app.command()(train.train)
app.command("eval")(train.evaluate)
app.add_typer(data.app, name="data")


def main() -> None:
    try:
        app(prog_name="reelrl")
    except ReelError as error:
        _fail(str(error) if isinstance(error, Interrupted) else f"error: {error}", error.exit_code)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        _fail(f"error: {where}{error.strerror or brief(error)}; check the path, its permissions and the free space", 1)


def _fail(message: str, exit_code: int) -> None:
    print(" ".join(message.splitlines()), file=sys.stderr)
    sys.exit(exit_code)
