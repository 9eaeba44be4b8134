"""`reelrl from-verl`"""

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
            metavar="[key=value ...]", help="More of verl's keys, which win. Other words are the script's $1, $2, ..."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn a verl launch command into settings, and say what became of each key. Nothing in it is run.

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
        account = translate(read_overrides([*words, *(word for word in more or () if "=" in word)]))
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}; give a verl launch script, or its log") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    if as_json:
        print_json({"settings": settings_of(account), "ignored": account.ignored, "unsupported": account.unsupported})
    for key, reason in account.unsupported.items():
        note(f"unsupported: {key}: {reason}")
    if account.unsupported:
        raise InputError(
            f"{name} has {count(len(account.unsupported), 'key')} that can't be kept as given; "
            "change each in the file, or by a key=value after its name"
        )
    if not as_json:
        print(as_yaml(account), end="")
    for text in account.notes:
        note(f"note: {text}")
    note(f"{len(account.given) - len(account.ignored)} translated, and {len(account.ignored)} without effect")
