"""Read the numbers that a user's function returns."""

from typing import Any


def as_number(value: Any) -> float | None:
    """Return one number of Python's, NumPy's or torch's as a float, and None for anything else. It may be NaN."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return float(value) if hasattr(value, "__float__") and not hasattr(value, "ndim") else None
