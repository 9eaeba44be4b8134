"""Prepare media for a reward where no model has seen them: in `score`, `data check` and `serve-env`."""

from collections.abc import Iterable
from dataclasses import replace

from reelrl.media.geometry import shrink
from reelrl.types import Medium


def within_budget(media: Iterable[Medium]) -> tuple[Medium, ...]:
    """Return the media with each frame scaled down to its pixel budget."""
    return tuple(replace(m, frames=tuple(shrink(f, m.max_pixels) for f in m.frames), original=None) for m in media)
