"""Load and call the user's reward function, as verl calls `compute_score`."""

import asyncio
import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from reelrl.files import file_digest
from reelrl.workers import import_function

KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


@cache
def _load(spec: str) -> tuple[Callable[..., Any], tuple[str, ...]]:
    """The function, and those of the keywords that it takes."""
    function = import_function(spec)
    signature = inspect.signature(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    taken = tuple(keyword for keyword in KEYWORDS if takes_any or keyword in signature.parameters)
    signature.bind(**dict.fromkeys(taken))
    return function, taken


def check_function(spec: str) -> str:
    """Load it. Returns the digest of the file that defines it."""
    path = getattr(sys.modules.get(_load(spec)[0].__module__), "__file__", None)
    return file_digest(Path(path)) if path else ""


def call_function(spec: str, source: str, reply: str, truth: Any, extra: dict[str, Any]) -> dict[str, float]:
    """The result as a mapping with a `score`. Entries that are not numbers are dropped."""
    function, taken = _load(spec)
    arguments = dict(zip(KEYWORDS, (source, reply, truth, extra), strict=True))
    result = function(**{keyword: arguments[keyword] for keyword in taken})
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    entries = result if isinstance(result, dict) else {"score": result}
    scores = {str(key): float(value) for key, value in entries.items() if _is_number(value)}
    if "score" not in scores:
        raise TypeError(f"it returned {result!r:.80}, not a number or a dict with a numeric score")
    return scores


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str) and getattr(value, "ndim", 0) == 0
