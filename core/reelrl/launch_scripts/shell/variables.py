"""Track a shell script's variables without running it. One set under an undecidable condition becomes unknown."""

import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from reelrl.launch_scripts.shell.words import (
    NAME,
    ShellLexer,
    ShellSyntaxError,
    Variables,
    unknown,
    unknown_reason,
    unset_variable,
)

GAP = re.compile(r"(?:\s|;(?!;)|\\\n|#.*)*")
_ASSIGNMENT = re.compile(rf"(?:(?:export|local|readonly|declare)(?: +-\w+)* +)?({NAME})(\+?)=(\(?)")
_KEYWORD = re.compile(r"(if|elif|else|then|fi|case|esac|for|while|until|do|done|:|\{|\}|;;)(?![\w=.-])")
_FUNCTION = re.compile(rf"(?:function +({NAME})(?: *\(\))?|({NAME}) *\(\))\s*\{{")
_PATTERNS = re.compile(r"\(?([^()\n]+)\)")
_AND_OR = re.compile(r"[ \t]*(&&|\|\|)\s*")
_REST = re.compile(r"""(?:\\\n|"[^"\n]*"|'[^'\n]*'|[ \t]#.*|(?!&&|\|\|)[^\n;])*""")
_SUBSHELL = re.compile(r"\((?!\()(?:[^()]|\([^()]*\))*\)")
_HEREDOC = re.compile(r"""(?<!<)<<-? *["'\\]?(\w+)""")
_COMPARISONS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
MaybeBool = bool | None


@dataclass
class _Block:
    """A block is an open `if`, `case`, loop, brace group or function, with the variables from before its branch."""

    line: int
    before: Variables
    runs: MaybeBool = None  # whether the current branch runs
    none_ran: MaybeBool = True  # whether all earlier branches were skipped
    subject: str | None = None  # the word that a `case` matches
    wants_pattern: bool = False
    function: str | None = None


def _and(first: MaybeBool, second: MaybeBool) -> MaybeBool:
    return False if False in (first, second) else first and second


def _not(known: MaybeBool) -> MaybeBool:
    return None if known is None else not known


def _joined(first: MaybeBool, connector: str, second: MaybeBool) -> MaybeBool:
    return _and(first, second) if connector == "&&" else _not(_and(_not(first), _not(second)))


class ShellScript:
    """A ShellScript holds the variables and open blocks at the end of a script's text."""

    def __init__(self, text: str, environment: Mapping[str, str]) -> None:
        """Interpret the whole text, starting from the environment's variables."""
        self.variables = {name: [value] for name, value in environment.items()}
        self._blocks, self.sourced, self.is_in_array = list[_Block](), list[str](), False
        self._lexer = lexer = ShellLexer(text, 0, self.variables)
        while lexer.take(GAP) and (start := lexer.at) < len(text):
            with suppress(ShellSyntaxError):  # most lines of a log are not shell
                self._statement()
            lexer.at, lexer.depth = max(lexer.at, start + 1), 0
            if found := _HEREDOC.search(text, start, lexer.at):  # an open heredoc holds the command
                lexer.take(re.compile(rf"(?s:.*?)\n\t*{found[1]}$", re.M))

    @property
    def function(self) -> str | None:
        """Return the name of the shell function that the text ends inside, if any."""
        return next(filter(None, (block.function for block in self._blocks)), None)

    @property
    def is_reachable(self) -> bool:
        """Return False if the end of the text is in a branch that is known not to run."""
        return all(block.runs is not False for block in self._blocks)

    def _statement(self) -> None:
        lexer = self._lexer
        if found := lexer.take(_KEYWORD):
            self._keyword(found[1])
        elif self._blocks and self._blocks[-1].wants_pattern and (found := lexer.take(_PATTERNS)):
            subject, patterns = self._blocks[-1].subject or "", [own.strip(" \"'") for own in found[1].split("|")]
            is_known = not unknown_reason(subject) and "$" not in found[1]
            self._branch(any(fnmatchcase(subject, own) for own in patterns) if is_known else None)
        elif found := lexer.take(_FUNCTION):
            self._open(None)
            self._blocks[-1].function = found[1] or found[2]
        elif not lexer.take(_SUBSHELL):
            self._chain()

    def _keyword(self, word: str) -> None:
        lexer = self._lexer
        if word in ("if", "while", "until", "{"):
            self._open(self._chain() if word == "if" else word == "{" or None)
        elif word == "case":
            subject = next(lexer.words(), "")
            lexer.take(re.compile(r"\s*in\b"))
            self._open(False)
            self._blocks[-1].subject, self._blocks[-1].wants_pattern = subject, True
        elif word == "for":
            name = next(lexer.words(), "")
            self.variables[name] = [unknown(f"${name} is a loop variable")]
            lexer.take(_REST)
            self._open(None)
        elif word == ":":  # as in `: "${NAME:=default}"`
            list(lexer.words())
        elif self._blocks and word not in ("then", "do"):
            self._branch(word == "else")
            if word == "elif":
                self._blocks[-1].runs = _and(self._blocks[-1].none_ran, self._chain())
            self._blocks[-1].wants_pattern = word == ";;"
            if word in ("fi", "esac", "done", "}"):
                self._blocks.pop()

    def _open(self, runs: MaybeBool) -> None:
        self._blocks.append(_Block(self._lexer.line, dict(self.variables), runs))

    def _branch(self, holds: MaybeBool) -> None:
        """End the innermost block's branch, and start one that runs if `holds` and no earlier branch ran."""
        block = self._blocks[-1]
        for name in [name for name, value in self.variables.items() if block.before.get(name) != value]:
            if block.runs is None:
                self.variables[name] = [unknown(f"${name} depends on the condition in line {block.line}")]
            elif not block.runs:
                del self.variables[name]
                self.variables.update({name: block.before[name]} if name in block.before else {})
        block.none_ran = _and(block.none_ran, _not(block.runs))
        block.before, block.runs, block.wants_pattern = dict(self.variables), _and(block.none_ran, holds), False

    def _chain(self) -> MaybeBool:
        """Interpret commands joined by `&&` and `||`, and return whether they succeed, or None if unknown."""
        found = self._command()
        while connector := self._lexer.take(_AND_OR):
            self._open(found if connector[1] == "&&" else _not(found))
            if self._lexer.take(re.compile(r"\{")):
                return None
            own = self._command()
            self._branch(False)
            self._blocks.pop()
            found = _joined(found, connector[1], own)
        return found

    def _command(self) -> MaybeBool:
        lexer, before = self._lexer, dict(self.variables)
        if found := lexer.take(re.compile(r" *\[(\[?) ")):
            return self._test(has_patterns=bool(found[1]))
        has_assigned = False
        while found := lexer.take(_ASSIGNMENT):
            name, earlier = found[1], self.variables.get(found[1], []) if found[2] else []
            if found[3]:
                self.variables[name] = [*earlier, *lexer.words(in_array=True)]
                self.is_in_array, lexer.at = lexer.at >= len(lexer.text), lexer.at + 1
            else:
                self.variables[name] = ["".join(earlier[:1]) + lexer.word()]
            has_assigned = bool(lexer.take(re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")))
        rest = found[0].strip() if (found := lexer.take(_REST)) else ""
        if rest and has_assigned:  # VAR=value before a command applies only to that command
            self.variables.clear()
            self.variables.update(before)
        self._side_effects(rest)
        return {"true": True, "false": False}.get(ShellLexer(rest, 0, self.variables).word()) if rest else None

    def _side_effects(self, command: str) -> None:
        """Mark as unknown every variable that an uninterpreted command may set."""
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
            self.variables[name] = [unknown(f"${name} is changed by line {self._lexer.line}, which is not followed")]

    def _test(self, has_patterns: bool) -> MaybeBool:
        """Evaluate the condition that follows `[` or `[[`."""
        words = ["" if unset_variable(word) else word for word in self._lexer.words()]
        if words[-1:] in (["]"], ["]]"]):
            return _holds(words[:-1], has_patterns)
        if not (connector := self._lexer.take(_AND_OR)):
            return None
        return _joined(_holds(words, has_patterns), connector[1], self._test(has_patterns))


def _holds(words: list[str], has_patterns: bool) -> MaybeBool:
    """Evaluate a comparison of strings or integers. Return None for any other test."""
    if any(map(unknown_reason, words)):
        return None
    match words:
        case ["-n" | "-z" as sign, text]:
            return bool(text) == (sign == "-n")
        case [left, "=" | "==" | "!=" as sign, right]:
            return (fnmatchcase(left, right) if has_patterns else left == right) == (sign != "!=")
        case [left, sign, right] if sign in _COMPARISONS and left.isdecimal() and right.isdecimal():
            return _COMPARISONS[sign](int(left), int(right))
    return None
