"""Downscale media step by step, for prompts that exceed the context. Nothing is cropped."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from reelrl.media.timeline import spread
from reelrl.types import Medium

MIN_PIXELS = 56 * 56
STEP = 0.85  # each step scales an image's pixels by STEP**2, and a video's pixels and frames by STEP each


def smaller_versions(media: Sequence[Medium]) -> Iterator[list[Medium]]:
    """Yield the media unchanged, then ever smaller, down to one frame each at the minimum size."""
    version, scale = list(media), 1.0
    while True:
        yield version
        if all(len(medium.frames) == 1 and medium.max_pixels <= MIN_PIXELS for medium in version):
            return
        scale *= STEP
        version = [_scaled(medium, scale) for medium in media]


def _scaled(medium: Medium, scale: float) -> Medium:
    width, height = medium.frames[0].size
    used = min(medium.max_pixels, max(width * height, medium.min_pixels))
    pixels = min(medium.max_pixels, max(MIN_PIXELS, int(used * scale ** (2 if medium.kind == "image" else 1))))
    medium = replace(medium, min_pixels=min(medium.min_pixels, pixels), max_pixels=pixels)
    if medium.kind == "image":
        return medium
    indices = sorted(set(spread(medium.timestamps, max(1, round(len(medium.frames) * scale)))))
    return replace(
        medium, frames=tuple(medium.frames[i] for i in indices), timestamps=tuple(medium.timestamps[i] for i in indices)
    )
