"""Split and expand a line of shell as bash would, as far as that can be done without running anything."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from reelrl.errors import InputError
from reelrl.files import MAX_NESTING

Variables = dict[str, list[str]]  # a plain variable is an array of one
UNKNOWN = re.compile(r"\0([^\0]*)\0")
NAME = r"[A-Za-z_]\w*"
MAX_LENGTH = 1 << 20
# These mark where an expansion splits a word, and where quotes preserve an empty word.
_WORD_BREAK, _QUOTED = "\1", "\2"
_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_REDIRECTION = re.compile(r"(?:\d?(?:>>?|<)&?|&>>?)[ \t]*")
_PARAMETER = re.compile(rf"({NAME}|\d+|[@*])(\[(?:[@*]|\d+)\])?(:?[-=+?]|##?|%%?)?")
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),
}


class ShellSyntaxError(InputError):
    """A quote or expansion is not closed, or is nested too deeply."""


def unknown(why: str) -> str:
    """Return a placeholder for a value that can't be known without running the script. It carries the reason."""
    return f"\0{' '.join(UNKNOWN.sub('...', why).split()).replace(' ', chr(0xA0))}\0"


def unknown_reason(word: str) -> str | None:
    """Return the reason in the word's first `unknown` placeholder, or None if the word is fully known."""
    found = UNKNOWN.search(word)
    return found[1].replace("\xa0", " ") if found else None


def unset_variable(word: str) -> str | None:
    """Return the variable's name if the word is nothing but an unset variable, and otherwise None."""
    found = re.fullmatch(r"\0\$(\w+)\xa0is\xa0not\xa0set\0", word)
    return found[1] if found else None


def _trimmed(value: str, sign: str, pattern: str) -> str:
    """Remove a prefix or suffix, as `${value#pattern}`, `##`, `%` and `%%` do."""
    sizes = range(len(value) + 1)
    for size in reversed(sizes) if len(sign) == 2 else sizes:
        cut = size if sign[0] == "#" else len(value) - size
        if fnmatchcase(value[:cut] if sign[0] == "#" else value[cut:], pattern):
            return value[cut:] if sign[0] == "#" else value[:cut]
    return value


@dataclass
class ShellLexer:
    """A ShellLexer reads words from the position `at` in a script, and expands quotes and variables."""

    text: str
    at: int
    variables: Variables
    depth: int = 0

    @property
    def line(self) -> int:
        """Return the line number of the current position, counting from 1."""
        return self.text.count("\n", 0, self.at) + 1

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match the pattern at the current position, and advance past it if it matches."""
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def words(self, in_array: bool = False) -> Iterator[str]:
        """Yield the expanded words up to the end of the command, or of the array."""
        while self.take(_BLANK):
            if in_array and self.text.startswith("\n", self.at):
                self.at += 1
            elif self.take(_REDIRECTION):
                self.word()
            elif self.text[self.at : self.at + 1] in "\n;|&()<>":  # also true at the end of the text
                return
            else:
                yield from (
                    part.replace(_QUOTED, "") for part in self._until(" \t\n;|&()<>").split(_WORD_BREAK) if part
                )

    def word(self) -> str:
        """Read one word without splitting it, as in an assignment."""
        return _whole(self._until(" \t\n;|&()<>"))

    def _until(self, ends: str, is_quoted: bool = False) -> str:
        found, start, self.depth = "", self.line if ends in '"}' else 0, self.depth + 1
        while self.at < len(self.text) and (char := self.text[self.at]) not in ends:
            if self.depth > MAX_NESTING or len(found) > MAX_LENGTH:
                raise ShellSyntaxError(f"line {self.line} is nested too deeply, or expands too far; simplify it")
            self.at += 1
            found += self._part(char, is_quoted)
        self.depth -= 1
        if start:
            if self.at >= len(self.text):
                raise ShellSyntaxError(f"line {start} lacks a closing {ends}; add it")
            self.at += 1
        return found

    def _part(self, char: str, is_quoted: bool) -> str:
        if char == "\\":
            escaped, self.at = self.text[self.at : self.at + 1], self.at + 1
            return "" if escaped == "\n" else "\\" * (is_quoted and escaped not in '$`"\\') + escaped
        if char == '"':
            inner = self._until('"', is_quoted=True)
            return inner if _WORD_BREAK in inner else _QUOTED + inner
        if char == "'" and not is_quoted:
            return _QUOTED + self._raw("'")
        if char == "`":
            return unknown(f"`{self._raw('`')[:40]}` is not run here")
        return self._expansion(is_quoted) if char == "$" else char

    def _raw(self, closing: str, opening: str = "") -> str:
        depth, start = 1, self.at
        for end in range(start, len(self.text)):
            if not (depth := depth + (self.text[end] == opening) - (self.text[end] == closing)):
                self.at = end + 1
                return self.text[start:end]
        raise ShellSyntaxError(f"line {self.line} lacks a closing {closing}; add it")

    def _expansion(self, is_quoted: bool) -> str:
        opening = self.text[self.at : self.at + 1]
        self.at += opening in ("(", "{")
        if opening == "(":
            inner = self._raw(")", "(")
            return self._arithmetic(inner) if inner.startswith("(") else unknown(f"$({inner[:40]}) is not run here")
        if opening != "{":
            bare = self.take(re.compile(rf"{NAME}|[\d@*$!?#]"))
            return self._value(bare[0], None, is_quoted) if bare else "$"
        start, found = self.at, self.take(_PARAMETER)
        other = self._until("}", is_quoted)
        if not found or (other and not found[3]):
            return unknown(f"${{{self.text[start : self.at][:40]} is not evaluated here")
        name, sign, value = found[1], found[3] or "", self._value(found[1], found[2], is_quoted)
        if sign.startswith(("#", "%")):
            return value + other if unknown_reason(value + other) else _trimmed(value, sign, _whole(other))
        is_set = name in self.variables and (not sign.startswith(":") or any(self.variables[name]))
        if sign.endswith("+"):
            return value if is_set and unknown_reason(value) else other * is_set
        if is_set or sign in ("", "?", ":?"):
            return value
        if sign.endswith("="):
            self.variables[name] = [_whole(other)]
        return other if is_quoted or _QUOTED in other else re.sub(r"[ \t\n]+", _WORD_BREAK, other)

    def _value(self, name: str, index: str | None, is_quoted: bool) -> str:
        if name in "@*" and name not in self.variables:
            return _WORD_BREAK  # the script's own arguments are given after the file's name, and come last
        if name not in self.variables:
            return unknown(f"${name} is not set")
        values, is_all = self.variables[name], index in ("[@]", "[*]")
        if not is_all and not (len(values) == 1 and unknown_reason(values[0])):
            values = values[int((index or "[0]")[1:-1]) :][:1]
        if is_quoted:
            return _WORD_BREAK.join(values) if values or not is_all else _WORD_BREAK
        return re.sub(r"[ \t\n]+", _WORD_BREAK, " ".join(values))

    def _arithmetic(self, expression: str) -> str:
        """Evaluate an arithmetic expansion that has only integers, variables and + - * /."""

        def value(node: Any) -> int:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            return int(self.variables[node.id][0] if isinstance(node, ast.Name) else str(node.value))

        try:
            expanded = _whole(ShellLexer(expression + '"', 0, self.variables, self.depth)._until('"', is_quoted=True))
            return str(value(ast.parse(expanded, mode="eval").body))
        except (SyntaxError, KeyError, IndexError, ValueError, AttributeError, ArithmeticError, RecursionError):
            unset = [name for name in re.findall(NAME, expression) if name not in self.variables]
            return unknown(
                f"${unset[0]} in an arithmetic expansion is not set"
                if unset
                else f"$({expression[:40]}) is not evaluated here"
            )


def _whole(word: str) -> str:
    return word.replace(_WORD_BREAK, " ").replace(_QUOTED, "")
