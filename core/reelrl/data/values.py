"""Undo what file formats do to a row's values."""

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


def without_nulls(value: Any, depth: int = 0) -> Any:
    """Arrow gives each row of a struct column every key, as null where the row had none. pandas writes NaN."""
    if not isinstance(value, dict | list | tuple):
        return value
    if depth >= MAX_NESTING:
        raise InputError(f"it is nested more than {MAX_NESTING} deep; flatten it")
    if isinstance(value, dict):
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: without_nulls(item, depth + 1) for key, item in present if type(item) is not float or item == item}
    return [without_nulls(item, depth + 1) for item in value]


def structured(value: Any) -> Any:
    """The list or mapping that a text spells in JSON, Python or NumPy, as CSV cells do. Anything else as it is."""
    if not isinstance(value, str) or value[:1] + value.rstrip()[-1:] not in ("[]", "{}"):
        return value
    with suppress(ValueError, RecursionError):
        return without_nulls(json.loads(value))
    # NumPy puts no commas between items, and Python would join such strings into one.
    literal = _NUMPY.sub(lambda match: (match["item"] or "") + "," * bool(match["gap"]), value)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("error")  # of a backslash that is no escape
        if isinstance(parsed := ast.literal_eval(literal), list | dict):
            return without_nulls(parsed)
    return value


def clean_text(text: str) -> str:
    """With accents composed, as tokenizers expect them. macOS stores them apart."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"its text has half of a character ({text[error.start]!a}); remove it") from error
    return unicodedata.normalize("NFC", text)


def label(value: Any) -> str:
    """An id or a source's name. pandas turns a column of whole numbers into floats once one is missing."""
    return re.sub(r"^(\d+)\.0$", r"\1", clean_text(str(value)).strip())
