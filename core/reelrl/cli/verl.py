"""The `reelrl from-verl` command translates a verl launch script into settings."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from reelrl.cli.options import AsJson, print_json
from reelrl.errors import InputError, count


def from_verl(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A script or a log; - for standard input.")] = "-",
    more: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[key=value ...]", help="Further verl overrides. Other words are the script's $1, $2, ..."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn a verl launch command into settings, and report the outcome for each key. Nothing in it is run.

    Example: reelrl from-verl run_grpo.sh > mine.yaml
    """
    from reelrl.cli.display import note, progress
    from reelrl.from_verl.overrides import read_overrides
    from reelrl.from_verl.script import arguments
    from reelrl.from_verl.text import as_yaml, settings_of
    from reelrl.from_verl.translate import translate

    name = "standard input" if file == "-" else file
    if file == "-" and sys.stdin.isatty():
        note("Paste the command, and end it with Ctrl-D.")
    try:
        content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        own = {str(place): word for place, word in enumerate((word for word in more or () if "=" not in word), 1)}
        with progress():
            words = arguments(content, os.environ | own)
        translation = translate(read_overrides([*words, *(word for word in more or () if "=" in word)]))
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}; give a verl launch script, or its log") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    refusal = (
        f"{name} has {count(len(translation.unsupported), 'key')} that can't be kept as given; "
        "change each in the file, or by a key=value after its name"
    )
    if as_json:
        keys = {"ignored": translation.ignored, "unsupported": translation.unsupported}
        print_json({"settings": settings_of(translation), **keys} | ({"error": refusal} if keys["unsupported"] else {}))
    for key, reason in translation.unsupported.items():
        note(f"unsupported: {key}: {reason}")
    if translation.unsupported:
        note(f"error: {refusal}")  # not raised, since --json has printed its one object
        raise typer.Exit(InputError.exit_code)
    if not as_json:
        print(as_yaml(translation), end="")
    for text in translation.notes:
        note(f"note: {text}")
    note(
        f"{len(translation.given) - len(translation.ignored)} translated, and {len(translation.ignored)} without effect"
    )
