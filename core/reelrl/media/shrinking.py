"""Smaller and smaller versions of media, for what does not fit a context. Each shows all of the picture."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from reelrl.media.timeline import spread
from reelrl.types import Medium

LEAST_PIXELS = 56 * 56
STEP = 0.85  # an image loses it twice in pixels, and a video once in pixels and once in frames


def smaller_versions(media: Sequence[Medium]) -> Iterator[list[Medium]]:
    """The media as they are, and then in steps down to one frame each, of the least size."""
    version, scale = list(media), 1.0
    while True:
        yield version
        if all(len(medium.frames) == 1 and medium.max_pixels <= LEAST_PIXELS for medium in version):
            return
        scale *= STEP
        version = [_scaled(medium, scale) for medium in media]


def _scaled(medium: Medium, scale: float) -> Medium:
    width, height = medium.frames[0].size
    used = min(medium.max_pixels, max(width * height, medium.min_pixels))
    pixels = min(medium.max_pixels, max(LEAST_PIXELS, int(used * scale ** (2 if medium.kind == "image" else 1))))
    medium = replace(medium, min_pixels=min(medium.min_pixels, pixels), max_pixels=pixels)
    if medium.kind == "image":
        return medium
    kept = sorted(set(spread(medium.timestamps, max(1, round(len(medium.frames) * scale)))))
    return replace(
        medium, frames=tuple(medium.frames[i] for i in kept), timestamps=tuple(medium.timestamps[i] for i in kept)
    )
