"""Parse `key=value` overrides, as Hydra reads them for verl and OmegaConf for EasyR1."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from reelrl.errors import InputError, suggest
from reelrl.files import MAX_NESTING
from reelrl.launch_scripts.shell.words import unknown, unknown_reason

DROPPED = object()  # the value of a key that `~key` has removed
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_KEY = rf"(?:{_QUOTED}|(?:[\w.*-]|\\.)+)\s*:(?!//)"
_TOKEN = re.compile(rf"\s*({_KEY}|{_QUOTED}|[][{{}},]|(?:\$\{{[^}}]*\}}|\0[^\0]*\0|[^][{{}},])+)")
_WORDS = {"true": True, "false": False, "null": None}
log = logging.getLogger(__name__)


def read_overrides(words: Sequence[str], config: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the values by dotted key: those of `config`, then the overrides. Hydra's flags count as keys."""
    found = {key: value for name, tree in (config or {}).items() for key, value in _flat(name, tree)}
    remaining = iter(words)
    for word in remaining:
        key, equals, text = word.partition("=")
        if why := unknown_reason(key):
            raise InputError(f"some of the arguments can't be known: {why}; export what decides it, or try --run")
        if key.startswith("-"):
            found[key] = text if equals else next(remaining, "")
        elif key.startswith("~"):
            found |= dict.fromkeys(_matching(key[1:], found), DROPPED)
        elif not equals or not re.fullmatch(r"\+{0,2}[\w.@/-]+", key):
            cause = "a no-break space" if "\xa0" in word else "a space after a backslash" if word[0] == " " else None
            raise InputError(
                f"the argument {word[:80]!r} is not key=value; " + (f"remove {cause}" if cause else "correct it")
            )
        else:
            found |= _flat(key.lstrip("+"), _value(key, text.strip()))
    return {key: _resolved(value, found) for key, value in found.items()}


def _matching(pattern: str, given: dict[str, Any]) -> list[str]:
    """Return the keys that a key, a section or a glob names."""
    pattern = pattern.lstrip("+")
    if not (keys := [key for key in given if fnmatchcase(key, pattern) or key.startswith(f"{pattern}.")]):
        log.warning(f"{pattern} is not given, so nothing is dropped; {suggest(pattern, given, 'its default applies')}")
    return keys


def _flat(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _flat(f"{key}.{name}", inner)
    else:
        yield key, value


def _value(key: str, text: str) -> Any:
    if not text.startswith(("[", "{")):
        return _scalar(text)
    tokens = [token.strip() for token in reversed(_TOKEN.findall(text))]
    with suppress(IndexError, ValueError):
        value = _nested(tokens, 0)
        if not tokens:
            return value
    raise InputError(f"{key} has a list or a mapping whose brackets are not closed; quote the whole argument")


def _nested(tokens: list[str], depth: int) -> Any:
    if (opening := tokens.pop()) not in ("[", "{"):
        return _scalar(opening + tokens.pop() if opening.endswith(":") else opening)
    if depth > MAX_NESTING:
        raise ValueError
    pairs = []
    while tokens[-1] != "]}"[opening == "{"]:
        pairs.append((tokens.pop().rstrip(": ").strip("'\"") if opening == "{" else "", _nested(tokens, depth + 1)))
        if tokens[-1] == ",":
            tokens.pop()
    tokens.pop()
    return dict(pairs) if opening == "{" else [value for _, value in pairs]


def _scalar(text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if re.fullmatch(r"[+-]?(0|[1-9][\d_]{0,30})", text):
        return int(text.replace("_", ""))
    if re.fullmatch(r"[+-]?(\d+\.\d*|\.\d+|\d+(?=e))(e[+-]?\d+)?", text, re.I) and math.isfinite(float(text)):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _resolved(value: Any, given: dict[str, Any]) -> Any:
    """Resolve `${other.key}` interpolations, where the command gives that key a plain value."""

    def look_up(found: re.Match[str]) -> Any:
        other = given.get(found[1], found[0])
        return unknown(f"{found[0]} is not evaluated here") if other is DROPPED or "${" in str(other) else other

    if isinstance(value, list):
        return [_resolved(item, given) for item in value]
    if not isinstance(value, str) or unknown_reason(value):
        return value
    whole = re.fullmatch(reference := r"\$\{([^}]*)\}", value)
    return look_up(whole) if whole else re.sub(reference, lambda found: str(look_up(found)), value)
