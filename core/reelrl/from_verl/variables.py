"""Follow a script's assignments. What is set under a condition that can't be decided is unknown afterwards."""

import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from reelrl.from_verl.words import NAME, Reader, Unclosed, Variables, doubt, is_unset, unknown

GAP = re.compile(r"(?:\s|;(?!;)|\\\n|#.*)*")
_ASSIGNMENT = re.compile(rf"(?:(?:export|local|readonly|declare)(?: +-\w+)* +)?({NAME})(\+?)=(\(?)")
_KEYWORD = re.compile(r"(if|elif|else|then|fi|case|esac|for|while|until|do|done|:|\{|\}|;;)(?![\w=.-])")
_FUNCTION = re.compile(rf"(?:function +({NAME})(?: *\(\))?|({NAME}) *\(\))\s*\{{")
_PATTERNS = re.compile(r"\(?([^()\n]+)\)")
_JOINT = re.compile(r"[ \t]*(&&|\|\|)\s*")
_REST = re.compile(r"""(?:\\\n|"[^"\n]*"|'[^'\n]*'|[ \t]#.*|(?!&&|\|\|)[^\n;])*""")
_SUBSHELL = re.compile(r"\((?!\()(?:[^()]|\([^()]*\))*\)")
_DOCUMENT = re.compile(r"""(?<!<)<<-? *["'\\]?(\w+)""")
_ORDERS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
Known = bool | None


@dataclass
class _Block:
    line: int
    before: Variables
    runs: Known = None  # its present branch
    none_ran: Known = True  # of the earlier ones
    subject: str | None = None  # of a `case`
    wants_pattern: bool = False
    function: str | None = None


def _both(first: Known, second: Known) -> Known:
    return False if False in (first, second) else first and second


def _not(known: Known) -> Known:
    return None if known is None else not known


def _joined(first: Known, joint: str, second: Known) -> Known:
    return _both(first, second) if joint == "&&" else _not(_both(_not(first), _not(second)))


class Script:
    def __init__(self, text: str, environment: Mapping[str, str]) -> None:
        """Reads all of the text."""
        self.variables = {name: [value] for name, value in environment.items()}
        self._blocks, self.sourced, self.is_in_array = list[_Block](), list[str](), False
        self._reader = reader = Reader(text, 0, self.variables)
        while reader.take(GAP) and (start := reader.at) < len(text):
            with suppress(Unclosed):  # a log has lines of all kinds
                self._statement()
            reader.at, reader.depth = max(reader.at, start + 1), 0
            if found := _DOCUMENT.search(text, start, reader.at):  # if it does not end, the command is in it
                reader.take(re.compile(rf"(?s:.*?)\n\t*{found[1]}$", re.M))

    @property
    def function(self) -> str | None:
        """That the text ends in."""
        return next(filter(None, (block.function for block in self._blocks)), None)

    @property
    def may_get_here(self) -> bool:
        return all(block.runs is not False for block in self._blocks)

    def _statement(self) -> None:
        reader = self._reader
        if found := reader.take(_KEYWORD):
            self._keyword(found[1])
        elif self._blocks and self._blocks[-1].wants_pattern and (found := reader.take(_PATTERNS)):
            subject, patterns = self._blocks[-1].subject or "", [own.strip(" \"'") for own in found[1].split("|")]
            is_known = not doubt(subject) and "$" not in found[1]
            self._branch(any(fnmatchcase(subject, own) for own in patterns) if is_known else None)
        elif found := reader.take(_FUNCTION):
            self._open(None)
            self._blocks[-1].function = found[1] or found[2]
        elif not reader.take(_SUBSHELL):
            self._chain()

    def _keyword(self, word: str) -> None:
        reader = self._reader
        if word in ("if", "while", "until", "{"):
            self._open(self._chain() if word == "if" else word == "{" or None)
        elif word == "case":
            subject = next(reader.words(), "")
            reader.take(re.compile(r"\s*in\b"))
            self._open(False)
            self._blocks[-1].subject, self._blocks[-1].wants_pattern = subject, True
        elif word == "for":
            name = next(reader.words(), "")
            self.variables[name] = [unknown(f"${name} goes round a loop")]
            reader.take(_REST)
            self._open(None)
        elif word == ":":  # as in `: "${NAME:=default}"`
            list(reader.words())
        elif self._blocks and word not in ("then", "do"):
            self._branch(word == "else")
            if word == "elif":
                self._blocks[-1].runs = _both(self._blocks[-1].none_ran, self._chain())
            self._blocks[-1].wants_pattern = word == ";;"
            if word in ("fi", "esac", "done", "}"):
                self._blocks.pop()

    def _open(self, runs: Known) -> None:
        self._blocks.append(_Block(self._reader.line, dict(self.variables), runs))

    def _branch(self, holds: Known) -> None:
        """End the innermost block's branch, and start one that runs if this holds and none has run."""
        block = self._blocks[-1]
        for name in [name for name, value in self.variables.items() if block.before.get(name) != value]:
            if block.runs is None:
                self.variables[name] = [unknown(f"${name} depends on what line {block.line} finds")]
            elif not block.runs:
                del self.variables[name]
                self.variables.update({name: block.before[name]} if name in block.before else {})
        block.none_ran = _both(block.none_ran, _not(block.runs))
        block.before, block.runs, block.wants_pattern = dict(self.variables), _both(block.none_ran, holds), False

    def _chain(self) -> Known:
        """Commands between `&&` and `||`. Whether it succeeds."""
        found = self._command()
        while joint := self._reader.take(_JOINT):
            self._open(found if joint[1] == "&&" else _not(found))
            if self._reader.take(re.compile(r"\{")):
                return None
            own = self._command()
            self._branch(False)
            self._blocks.pop()
            found = _joined(found, joint[1], own)
        return found

    def _command(self) -> Known:
        reader, before = self._reader, dict(self.variables)
        if found := reader.take(re.compile(r" *\[(\[?) ")):
            return self._test(has_patterns=bool(found[1]))
        has_assigned = False
        while found := reader.take(_ASSIGNMENT):
            name, earlier = found[1], self.variables.get(found[1], []) if found[2] else []
            if found[3]:
                self.variables[name] = [*earlier, *reader.words(in_array=True)]
                self.is_in_array, reader.at = reader.at >= len(reader.text), reader.at + 1
            else:
                self.variables[name] = ["".join(earlier[:1]) + reader.word()]
            has_assigned = bool(reader.take(re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")))
        rest = found[0].strip() if (found := reader.take(_REST)) else ""
        if rest and has_assigned:  # they were only for that command
            self.variables.clear()
            self.variables.update(before)
        self._side_effects(rest)
        return {"true": True, "false": False}.get(Reader(rest, 0, self.variables).word()) if rest else None

    def _side_effects(self, command: str) -> None:
        """Of a command that is not followed: whatever it may set is unknown."""
        first, _, others = command.partition(" ")
        names = re.findall(rf"({NAME})\+?=", others) if first in ("export", "declare", "local", "eval") else []
        if first in ("let", "read", "mapfile", "readarray") or command.startswith(("((", "printf -v")):
            names = re.findall(rf"(?<![\w$-]){NAME}", command.partition("<")[0])
        elif first == "shift" or (first == "set" and "-- " in others):
            names = list("@*123456789")
        elif first in ("source", "."):
            self.sourced += others.split()[:1]
        for name in others.split() if first == "unset" else ():
            self.variables.pop(name, None)
        for name in names + re.findall(rf"^({NAME})\[[^]]*\]\+?=", command):
            self.variables[name] = [unknown(f"${name} is changed by line {self._reader.line}, which is not followed")]

    def _test(self, has_patterns: bool) -> Known:
        """What follows `[` or `[[`."""
        words = ["" if is_unset(word) else word for word in self._reader.words()]
        if words[-1:] in (["]"], ["]]"]):
            return _holds(words[:-1], has_patterns)
        if not (joint := self._reader.take(_JOINT)):
            return None
        return _joined(_holds(words, has_patterns), joint[1], self._test(has_patterns))


def _holds(words: list[str], has_patterns: bool) -> Known:
    """Only comparisons of text and of whole numbers are decided."""
    if any(map(doubt, words)):
        return None
    match words:
        case ["-n" | "-z" as sign, text]:
            return bool(text) == (sign == "-n")
        case [left, "=" | "==" | "!=" as sign, right]:
            return (fnmatchcase(left, right) if has_patterns else left == right) == (sign != "!=")
        case [left, sign, right] if sign in _ORDERS and left.isdecimal() and right.isdecimal():
            return _ORDERS[sign](int(left), int(right))
    return None
