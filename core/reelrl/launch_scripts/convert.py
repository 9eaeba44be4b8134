"""Turn a launch script, a log or a config into a Translation."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from reelrl.errors import InputError
from reelrl.files import text_encoding
from reelrl.launch_scripts.easyr1 import config as easyr1_config
from reelrl.launch_scripts.easyr1 import translate as easyr1
from reelrl.launch_scripts.shell.command import EASYR1, Command, Entrypoint, numbered_parameters
from reelrl.launch_scripts.shell.reading import read_arguments, warn_of_lost_arguments
from reelrl.launch_scripts.shell.running import run_script
from reelrl.launch_scripts.translation import Translation
from reelrl.launch_scripts.verl import translate as verl

_MAY_READ_ANY_PARAMETER = re.compile(r"\$\{?[@*#]|\b(shift|getopts|source)\b|^\s*\. ", re.M)


def convert(
    content: bytes, file: Path | None, entrypoint: Entrypoint, more: Sequence[str] = (), run: bool = False
) -> Translation:
    """Translate the trainer's command in `content`, which bash may run only if `run` is set.

    In `more`, each `key=value` and `~key` is added to the command, and the other words are the script's $1, $2, ...
    """
    text = content.decode(text_encoding(content), "replace").replace("\r\n", "\n")
    overrides = [word for word in more if "=" in word or word.startswith("~")]
    parameters = [word for word in more if word not in overrides]
    environment = os.environ | {str(place): word for place, word in enumerate(parameters, 1)}
    if is_config := entrypoint is EASYR1 and easyr1_config.is_config(text):
        command = Command([])
        overrides += parameters  # a config has none, so they are refused as overrides
    elif run:
        if not _MAY_READ_ANY_PARAMETER.search(text):  # else those that reach the trainer are refused as overrides
            _refuse_unread(text, parameters, "join a key and its value with =")
        command = run_script(text, file, entrypoint, parameters)
        warn_of_lost_arguments(text, entrypoint, environment)
    else:
        _refuse_unread(text, parameters, "join a key and its value with =, or add --run if it is read in another way")
        command = Command(read_arguments(text, entrypoint, environment))
    command.words, command.file = [*command.words, *overrides], file
    if entrypoint is EASYR1:
        translation = easyr1.translate(command, text if is_config else None)
    else:
        translation = verl.translate(command)
    if translation.folder.resolve() != Path.cwd():
        command.notes.append(
            f"relative paths start from {translation.folder}, so that folder is put before those that exist"
        )
    translation.notes[:0] = command.notes
    return translation


def _refuse_unread(text: str, parameters: Sequence[str], remedy: str) -> None:
    """Refuse a word that the script does not read by its number, since it would be lost."""
    if len(parameters) > (read := numbered_parameters(text)):
        raise InputError(
            f"the argument {parameters[read][:80]!r} is not key=value, and the script has no ${read + 1}; {remedy}"
        )
