"""Normalize cell values, undoing the artefacts of Arrow, pandas and CSV."""

import ast
import json
import re
import unicodedata
import warnings
from contextlib import suppress
from typing import Any

from reelrl.errors import InputError
from reelrl.files import MAX_NESTING

_STRING = r"""b?'(?:[^'\\]|\\.)*+'|b?"(?:[^"\\]|\\.)*+\""""
_NUMPY = re.compile(rf"""(?P<item>{_STRING}|[\]}}])(?P<gap>\s+(?=b?['"\[{{]))?|\barray(?=\()|,\s+dtype=\w+""", re.S)
_MAX_SYNTAX = 200_000  # characters outside a cell's strings. Python's parser takes about 300 bytes for each.

# JSON and Python read the start of \boxed, \frac, \times, \right or \neq as a control character. A tab or a line break
# is ordinary text, so it counts only before the rest of a LaTeX command.
LOST_BACKSLASH = re.compile(
    r"[\a\b][a-zA-Z]|\f(?:rac|orall|box|lat\b)|\v(?:ec|ar[a-z]+|dots|ert)\b"
    r"|\r(?:ight[a-z]*|ho|angle|floor|ceil|m)(?![a-z])"
    r"|\t(?:imes|heta|riangle[a-z]*|ilde|frac|herefore|ext[a-z]*(?=\s*\{)|(?<![\w\n\t]\t)(?:an|anh|au|o|op))(?![a-z])"
    r"|\n(?:eq|abla|otin|leq|geq)(?![a-z.:])|\A\nu\b|\$[^$\n]{0,200}\n(?:u|e|eg|ot)(?![a-z.):])[^$\n]{0,200}\$"
)


def without_nulls(value: Any, depth: int = 0) -> Any:
    """Drop None and NaN from nested mappings. Arrow fills a struct's missing keys with null, and pandas with NaN."""
    if not isinstance(value, dict | list | tuple):
        return value
    if depth >= MAX_NESTING:
        raise InputError(f"it is nested more than {MAX_NESTING} deep; flatten it")
    if isinstance(value, dict):
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: without_nulls(item, depth + 1) for key, item in present if type(item) is not float or item == item}
    return [without_nulls(item, depth + 1) for item in value]


def parse_structured(value: Any) -> Any:
    """Parse text that holds a list or mapping in JSON, Python or NumPy syntax. Return any other value unchanged."""
    if not isinstance(value, str) or value[:1] + value.rstrip()[-1:] not in ("[]", "{}"):
        return value
    with suppress(ValueError, RecursionError):
        return without_nulls(json.loads(value))
    if len(value) > _MAX_SYNTAX and len(re.sub(_STRING, "'", value, flags=re.S)) > _MAX_SYNTAX:
        return value
    # NumPy puts no commas between items, and Python would join such strings into one.
    literal = _NUMPY.sub(lambda match: (match["item"] or "") + "," * bool(match["gap"]), value)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("error")  # an invalid escape sequence is otherwise only a warning
        if isinstance(parsed := ast.literal_eval(literal), list | dict):
            return without_nulls(parsed)
    return value


def clean_text(text: str) -> str:
    """Normalize text to NFC, as tokenizers expect, and refuse lone surrogates. macOS stores accents decomposed."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"its text has an unpaired surrogate, which is half of a character ({text[error.start]!a}); remove it"
        ) from error
    return unicodedata.normalize("NFC", text)


def as_label(value: Any) -> str:
    """Return an id or a data source as text, without the ".0" that pandas adds to integers in a column with gaps."""
    return re.sub(r"^(\d+)\.0$", r"\1", clean_text(str(value)).strip())
