"""Compare questions that an environment has changed, which may hold arrays."""

from dataclasses import fields, is_dataclass
from typing import Any


def are_equal(first: Any, second: Any) -> bool:
    """Return `first == second`, where arrays and tensors are equal if their shapes and all their elements are."""
    if first is second:
        return True
    if hasattr(first, "shape") or hasattr(second, "shape"):
        return type(first) is type(second) and first.shape == second.shape and _all(first == second)
    if type(first) is type(second):
        if is_dataclass(first):
            return all(are_equal(getattr(first, f.name), getattr(second, f.name)) for f in fields(first) if f.compare)
        if isinstance(first, dict):
            return first.keys() == second.keys() and all(are_equal(first[key], second[key]) for key in first)
        if isinstance(first, list | tuple):
            return len(first) == len(second) and all(map(are_equal, first, second))
    return bool(first == second)


def _all(matches: Any) -> bool:
    return bool(matches.all() if hasattr(matches, "all") else matches)
