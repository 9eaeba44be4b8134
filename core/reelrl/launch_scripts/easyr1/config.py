"""Layer EasyR1's config file and its overrides, as its `main` does."""

import re
from pathlib import Path
from typing import Any

from reelrl.config.yaml_text import parse_yaml
from reelrl.errors import InputError
from reelrl.launch_scripts.overrides import read_overrides
from reelrl.launch_scripts.shell.command import Command
from reelrl.launch_scripts.shell.words import unknown_reason

FUNCTION, FORMAT_PROMPT = "worker.reward.reward_function", "data.format_prompt"


def is_config(text: str) -> bool:
    """Return whether a text is one of EasyR1's configs, in YAML or JSON, and not a script or a log."""
    has_section = re.search(r"""^[\s{]*["']?(data|worker|algorithm|trainer)["']?:""", text, re.M)
    return bool(has_section) and not re.search(r"^[^#\n]*verl[./]trainer[./]main", text, re.M)


def read_keys(command: Command, config_text: str | None) -> tuple[dict[str, Any], Path]:
    """Return the keys of the config and the overrides, and the folder that their relative paths start from.

    The config is the file that `config=` names, or else `config_text`.
    """
    words = [word for word in command.words if not word.startswith("config=")]
    if names := [word.removeprefix("config=") for word in command.words if word.startswith("config=")]:
        if why := unknown_reason(name := names[-1]):
            raise InputError(f"its config can't be known: {why}; try --run, or add config=FILE after the file's name")
        folder = command.folder_with(name)
        if not (path := folder / name).is_file():
            raise InputError(
                f"its config {name} is neither here nor in a folder above the script; run this in EasyR1's folder, "
                "or add config=FILE after the file's name"
            )
        return read_overrides(words, _parse(path.read_bytes(), str(path))), folder
    given = read_overrides(words, _parse(config_text or "", "the config"))
    return given, command.folder_with(str(given.get(FUNCTION)).partition(":")[0], given.get(FORMAT_PROMPT))


def _parse(text: str | bytes, origin: str) -> dict[str, Any]:
    config = parse_yaml(text, origin, is_typed=lambda _: True, has_exponents=lambda _: True) or {}
    if not isinstance(config, dict):
        raise InputError(f"{origin} holds no keys; give a YAML file with the sections data, worker and trainer")
    return config
