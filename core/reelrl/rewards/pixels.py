"""Prepare media for a reward where no model has seen them: in `score`, `data check` and `serve-env`."""

from collections.abc import Iterable
from dataclasses import replace

from reelrl.media.geometry import shrink
from reelrl.types import Medium


def within_budget(media: Iterable[Medium]) -> tuple[Medium, ...]:
    """Return the media with each frame scaled down to its pixel budget."""
    return tuple(map(_shrunk, media))


def _shrunk(medium: Medium) -> Medium:
    frames = tuple(shrink(frame, medium.max_pixels) for frame in medium.frames)
    return replace(medium, frames=frames, original=None, original_size=tuple(medium.describe()["original_size"]))
