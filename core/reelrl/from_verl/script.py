"""Find the verl command in a launch script or a log, and expand its arguments."""

import ast
import logging
import re
from collections.abc import Mapping
from contextlib import suppress

from reelrl.errors import InputError
from reelrl.files import text_encoding
from reelrl.from_verl.variables import GAP, ShellScript
from reelrl.from_verl.words import NAME, ShellLexer, unset_variable

MODULE = "verl.trainer.main_ppo"
TRACE = "give the plain command, or the log of a run with set -x"
_COMMAND = re.compile(r"""-m(?:\s|\\\n)*(["']?)verl\.trainer\.main_ppo\1|python[\d.]*\s+\S*main_ppo\.py""")
_NOISE = re.compile(r"\x1b\[[\d;]*[A-Za-z]|[\0-\2]|(?<=\\\n)> ")  # colours, lexer markers and shell prompts
_OVERRIDE = re.compile(r"""(?:[\w.,/\]'"-]+ +)??["']?\+{0,2}[a-z_]+(?:\.\w+)+=|"?\$\{?\w+\[@""")
log = logging.getLogger(__name__)


def arguments(content: bytes, environment: Mapping[str, str]) -> list[str]:
    """Return the arguments of the file's verl command, with the script's and the environment's variables expanded."""
    text = _NOISE.sub("", content.decode(text_encoding(content), "replace").replace("\r\n", "\n"))
    commands: dict[str, tuple[int, list[str]]] = {}  # a log may repeat a command with other quoting
    for found in _COMMAND.finditer(text):
        lead = re.split(r"(?<!\\)\n", text[: found.start()])[-1]
        if re.match(r"\s*(#|(\++ )?(echo|printf)\b[^;&|]*$)", lead):
            continue
        if (before := ShellScript(text[: found.start()], environment)).is_reachable:
            lexer = ShellLexer(text, found.end(), before.variables)
            line, words = lexer.line, _words(lexer, before, lead)
            commands.setdefault(re.sub(r"""[\s'"]""", "", "".join(words)), (line, words))
    commands.pop("", None)
    if len(commands) > 1:
        lines = ", ".join(str(line) for line, _ in commands.values())
        raise InputError(f"lines {lines} start different commands; keep one of them")
    return next(iter(commands.values()))[1] if commands else _without_command(text)


def _words(lexer: ShellLexer, before: ShellScript, lead: str) -> list[str]:
    """Read the command's arguments, and refuse a command whose arguments may be incomplete."""
    line = lexer.line
    if before.is_in_array or re.search(r"""[\s=]("[^"]*|'[^']*)$""", re.sub(r""""[^"]*"|'[^']*'""", "_", lead)):
        raise InputError(f"the command in line {line} is inside quotes or an array, which is not followed; {TRACE}")
    words = list(lexer.words())
    if (name := before.function) and re.search(
        rf"""(^|[;&])\s*((export +)?{NAME}\+?=|{name}[ \t]+(?!"?\$@"?\s*($|[;|&>])|\d?>)[^\s;|&#])""",
        lexer.text[lexer.at :],
        re.M,
    ):
        raise InputError(f"the command in line {line} depends on how its function {name} is called; {TRACE}")
    lexer.take(GAP)
    if lexer.take(_OVERRIDE):
        raise InputError(
            f"line {lexer.line} has an argument, and the command has ended before it; "
            "end each of its lines with a backslash, with no space after it and no comment between them"
        )
    for name in before.sourced:
        log.warning(f"{name} is not read, so export what it sets")
    for name in filter(None, map(unset_variable, words)):
        log.warning(f"${name} is not set, and so adds no arguments")
    return [word for word in words if not unset_variable(word)]


def _without_command(text: str) -> list[str]:
    """Return the overrides from Hydra's error message in a log, or explain why no command was found."""
    if found := re.search(r"executing job with overrides: (\[.*\])", text):  # Hydra prints this after an error
        with suppress(ValueError, SyntaxError, RecursionError):
            return list(map(str, ast.literal_eval(found[1])))
    if (other := re.search(r"-m\s+((?:recipe|verl)\.[\w.]*main\w*)", text)) and other[1] != MODULE:
        raise InputError(f"it starts {other[1]}, whose defaults are not known; to take verl's, write {MODULE} there")
    raise InputError(f"it has no `python3 -m {MODULE}` with arguments; give a launch script, or its log with set -x")
