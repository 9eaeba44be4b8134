"""Load and call a custom reward function, using verl's `compute_score` convention."""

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
    """Import the function, and return it with the subset of KEYWORDS that it accepts."""
    function = import_function(spec)
    signature = inspect.signature(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    accepted = tuple(keyword for keyword in KEYWORDS if takes_any or keyword in signature.parameters)
    signature.bind(**dict.fromkeys(accepted))
    return function, accepted


def check_function(spec: str) -> str:
    """Import the function, check its signature, and return the hash of the file that defines it."""
    path = getattr(sys.modules.get(_load(spec)[0].__module__), "__file__", None)
    return file_digest(Path(path)) if path else ""


def call_function(spec: str, source: str, reply: str, truth: Any, extra: dict[str, Any]) -> dict[str, float]:
    """Call the function, and return its numeric outputs as a mapping that includes `score`."""
    function, accepted = _load(spec)
    arguments = dict(zip(KEYWORDS, (source, reply, truth, extra), strict=True))
    result = function(**{keyword: arguments[keyword] for keyword in accepted})
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    entries = result if isinstance(result, dict) else {"score": result}
    scores = {str(key): float(value) for key, value in entries.items() if _is_number(value)}
    if "score" not in scores:
        raise TypeError(f"it returned {result!r:.80}, not a number or a dict with a numeric score")
    return scores


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str) and getattr(value, "ndim", 0) == 0
