"""Find the command in a script or a log, and give its arguments, with the variables that were set before it."""

import json
import re
from collections.abc import Mapping

from reelrl.errors import InputError
from reelrl.from_verl.variables import GAP, Script
from reelrl.from_verl.words import Reader

MODULE = "verl.trainer.main_ppo"
_COMMAND = re.compile(
    r"""(?:-m(?:\s|\\\n)*["']?verl\.trainer\.main_ppo|python[\d.]*\s+\S*main_ppo\.py)(?:["'](?=\s))?"""
)
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_OVERRIDE = re.compile(r"""["']?\+{0,2}[a-z_]+(?:\.\w+)+=|"?\$\{?\w+\[@""")


def arguments(content: bytes, environment: Mapping[str, str]) -> list[str]:
    text = _COLOUR.sub("", content.decode(json.detect_encoding(content), "replace"))
    text = re.sub(r"[\0-\2]", "", text.replace("\r\n", "\n"))
    commands: dict[tuple[str, ...], int] = {}
    for found in _COMMAND.finditer(text):
        if not text[text.rfind("\n", 0, found.start()) + 1 : found.start()].lstrip().startswith("#"):
            if not (before := Script(text[: found.start()], environment)).may_get_here:
                continue
            reader = Reader(text, found.end(), before.variables)
            line = reader.line
            commands.setdefault(tuple(reader.words()), line)
            reader.take(GAP)
            if reader.take(_OVERRIDE):
                raise InputError(
                    f"line {reader.line} has an argument, and the command has ended before it; "
                    "end each of its lines with a backslash, with no space after it and no comment between them"
                )
    if len(commands := {words: line for words, line in commands.items() if words}) > 1:
        raise InputError(f"lines {', '.join(map(str, commands.values()))} start different commands; keep one of them")
    if not commands:
        raise InputError(
            f"it has no `python3 -m {MODULE}` with arguments; give a launch script, or its log with set -x"
        )
    return list(next(iter(commands)))
