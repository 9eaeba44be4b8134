"""Convert coordinates from a model's or a data set's unit to the pixels of the upright, original image."""

from collections.abc import Mapping, Sequence
from typing import Any

SCALES = {"thousandths": 1000, "percent": 100, "fraction": 1}
TRUTH_UNITS = ("pixels", "stored_pixels", *SCALES)
REPLY_UNITS = ("pixels", "view_pixels", *SCALES)
# For each EXIF orientation: whether the stored image's axes swap, and whether the upright x and y then run backwards.
_ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def reply_to_pixels(values: Sequence[float], unit: str, medium: Mapping[str, Any]) -> tuple[float, ...]:
    """Convert a box or a point that was measured on what the model saw, which may be resized and padded."""
    if unit == "pixels":
        return tuple(values)
    if unit == "view_pixels" and "view_size" not in medium:
        raise ValueError("view_pixels need the size at which the model got the image; set model.path")
    scale = medium["view_size"] if unit == "view_pixels" else (SCALES[unit],) * 2
    size, coverage = medium["original_size"], medium.get("coverage", (1, 1))
    return tuple(((value / scale[i % 2] - 0.5) / coverage[i % 2] + 0.5) * size[i % 2] for i, value in enumerate(values))


def truth_to_pixels(values: Sequence[float], unit: str, medium: Mapping[str, Any]) -> tuple[float, ...]:
    """Convert a box or a point that was measured on the original image."""
    if unit == "pixels":
        return tuple(values)
    width, height = size = medium["original_size"]
    if unit != "stored_pixels":
        return tuple(value / SCALES[unit] * size[i % 2] for i, value in enumerate(values))
    swaps, flips_x, flips_y = _ORIENTATIONS[medium.get("exif_orientation", 1)]
    xs, ys = (values[1::2], values[::2]) if swaps else (values[::2], values[1::2])
    xs, ys = sorted(width - x if flips_x else x for x in xs), sorted(height - y if flips_y else y for y in ys)
    return tuple(value for corner in zip(xs, ys, strict=True) for value in corner)
