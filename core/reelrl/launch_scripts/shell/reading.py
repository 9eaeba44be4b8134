"""Find the trainer's command in a launch script or a log, and expand its arguments without running anything."""

import ast
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from reelrl.errors import InputError
from reelrl.launch_scripts.shell.command import TRAINER_MODULE, Entrypoint
from reelrl.launch_scripts.shell.variables import GAP, ShellScript
from reelrl.launch_scripts.shell.words import NAME, ShellLexer, unset_variable

_REMEDY = "add --run to let bash work it out, or give the log of a run with set -x"
_NOISE = re.compile(r"\x1b\[[\d;]*[A-Za-z]|[\0-\2]|(?<=\\\n)> ")  # colours, lexer markers and shell prompts
_OVERRIDE = re.compile(r"""(?:[\w.,/\]'"-]+ +)??["']?\+{0,2}[a-z_]+(?:\.\w+)+=|"?\$\{?\w+\[@""")
log = logging.getLogger(__name__)


def read_arguments(text: str, entrypoint: Entrypoint, environment: Mapping[str, str]) -> list[str]:
    """Return the trainer's arguments, with the script's and the environment's variables expanded."""
    text = _NOISE.sub("", text)
    commands: dict[str, tuple[int, list[str]]] = {}  # a log may repeat a command with other quoting
    for lexer, before, lead in _commands(text, entrypoint, environment):
        line, words = lexer.line, _words(lexer, before, lead)
        commands.setdefault(re.sub(r"""[\s'"]""", "", "".join(words)), (line, words))
    commands.pop("", None)
    if len(commands) > 1:
        lines = ", ".join(str(line) for line, _ in commands.values())
        raise InputError(f"lines {lines} start different commands; keep one, or add --run to take the one that starts")
    return next(iter(commands.values()))[1] if commands else _without_command(text, entrypoint)


def warn_of_lost_arguments(text: str, entrypoint: Entrypoint, environment: Mapping[str, str]) -> None:
    """Warn if the trainer's command ends before its last argument. Bash itself leaves the rest out without a word."""
    with suppress(InputError):  # bash can read more than this reader can
        for lexer, before, lead in _commands(_NOISE.sub("", text), entrypoint, environment):
            if not _is_quoted(before, lead) and list(lexer.words()) and (problem := _lost_argument(lexer)):
                log.warning(f"{problem}. As in a real run, that argument and those after it are left out")


def _commands(
    text: str, entrypoint: Entrypoint, environment: Mapping[str, str]
) -> Iterator[tuple[ShellLexer, ShellScript, str]]:
    """Yield, for each command that starts the trainer, a lexer at its arguments, the script before it, and its lead."""
    modules, files = entrypoint.modules, entrypoint.files
    for found in re.finditer(rf"""-m(?:\s|\\\n)*(["']?){modules}\b\1|python[\d.]*\s+{files}""", text):
        lead = re.split(r"(?<!\\)\n", text[: found.start()])[-1]
        if re.match(r"\s*(#|(\++ )?(echo|printf)\b[^;&|]*$)", lead):
            continue
        if (before := ShellScript(text[: found.start()], environment)).is_reachable:
            yield ShellLexer(text, found.end(), before.variables), before, lead


def _is_quoted(before: ShellScript, lead: str) -> bool:
    """Return whether the command that starts with `lead` is inside quotes or an array."""
    unclosed = re.search(r"""[\s=]("[^"]*|'[^']*)$""", re.sub(r""""[^"]*"|'[^']*'""", "_", lead))
    return bool(before.is_in_array or unclosed)


def _lost_argument(lexer: ShellLexer) -> str | None:
    """Describe the mistake, if an argument follows the end of the command that the lexer has just read."""
    lexer.take(GAP)
    if not lexer.take(_OVERRIDE):
        return None
    return (
        f"line {lexer.line} has an argument, and the command has ended before it; "
        "end each of its lines with a backslash, with no space after it and no comment between them"
    )


def _words(lexer: ShellLexer, before: ShellScript, lead: str) -> list[str]:
    """Read the command's arguments, and refuse a command whose arguments may be incomplete."""
    line = lexer.line
    if _is_quoted(before, lead):
        raise InputError(f"the command in line {line} is inside quotes or an array, which is not followed; {_REMEDY}")
    words = list(lexer.words())
    if (name := before.function) and re.search(
        rf"""(^|[;&])\s*((export +)?{NAME}\+?=|{name}[ \t]+(?!"?\$@"?\s*($|[;|&>])|\d?>)[^\s;|&#])""",
        lexer.text[lexer.at :],
        re.M,
    ):
        raise InputError(f"the command in line {line} depends on how its function {name} is called; {_REMEDY}")
    if problem := _lost_argument(lexer):
        raise InputError(problem)
    for name in before.sourced:
        log.warning(f"{name} is not read, so export what it sets, or add --run")
    for name in filter(None, map(unset_variable, words)):
        log.warning(f"${name} is not set, and so adds no arguments")
    return [word for word in words if not unset_variable(word)]


def _without_command(text: str, entrypoint: Entrypoint) -> list[str]:
    """Return the overrides from Hydra's error message in a log, or explain why no command was found."""
    if found := re.search(r"executing job with overrides: (\[.*\])", text):  # Hydra prints this after an error
        with suppress(ValueError, SyntaxError, RecursionError):
            return list(map(str, ast.literal_eval(found[1])))
    if (other := re.search(rf"-m\s+({TRAINER_MODULE})", text)) and not entrypoint.is_started_by(other[1]):
        raise entrypoint.refuse_other(other[1])
    raise InputError(
        f"it has no `python3 -m {entrypoint.module}` with arguments; give a launch script or its log with set -x, "
        "or add --run if the script starts the trainer in another way"
    )
