"""Turn a launch script, a log or a config into a Translation."""

import os
from collections.abc import Sequence
from pathlib import Path

from reelrl.files import text_encoding
from reelrl.launch_scripts.easyr1 import config as easyr1_config
from reelrl.launch_scripts.easyr1 import translate as easyr1
from reelrl.launch_scripts.shell.command import EASYR1, Command, Entrypoint
from reelrl.launch_scripts.shell.reading import read_arguments
from reelrl.launch_scripts.shell.running import run_script
from reelrl.launch_scripts.translation import Translation
from reelrl.launch_scripts.verl import translate as verl


def convert(
    content: bytes, file: Path | None, entrypoint: Entrypoint, more: Sequence[str] = (), run: bool = False
) -> Translation:
    """Translate the trainer's command in `content`, which bash may run only if `run` is set.

    In `more`, each `key=value` and `~key` is added to the command, and the other words are the script's $1, $2, ...
    """
    text = content.decode(text_encoding(content), "replace").replace("\r\n", "\n")
    overrides = [word for word in more if "=" in word or word.startswith("~")]
    parameters = [word for word in more if word not in overrides]
    if is_config := entrypoint is EASYR1 and easyr1_config.is_config(text):
        command = Command([])
        overrides += parameters  # a config has none, so they are refused as overrides
    elif run:
        command = run_script(text, file, entrypoint, parameters)
    else:
        numbered = {str(place): word for place, word in enumerate(parameters, 1)}
        command = Command(read_arguments(text, entrypoint, os.environ | numbered))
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
