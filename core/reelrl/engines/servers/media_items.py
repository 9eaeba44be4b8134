"""Split a span's pixels into one item for each run of placeholders, so that a server resizes nothing itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat

from torch import Tensor

from reelrl.models.families import Family
from reelrl.models.families.qwen import INPUTS, Qwen3VL
from reelrl.types import KINDS, MediaKind, Span


@dataclass(frozen=True)
class MediaItem:
    """A MediaItem is an image, a SmolVLM tile, one of Qwen3's pairs of frames, or a whole Qwen2.5 video."""

    kind: MediaKind
    start: int  # of its placeholders, in the span's tokens
    length: int
    pixels: Tensor  # uint8, which the family's `normalisation` turns into floats
    grid: tuple[int, int, int] | None = None  # Qwen's grid_thw, in patches
    seconds: float | None = None  # Qwen2.5's, from one pair of frames to the next


def media_items(family: Family, span: Span) -> list[MediaItem]:
    """Return one item for each run of placeholders in the span, in order."""
    if not span.media:
        return []
    runs, inputs = list(_runs(family, span.tokens)), span.media.inputs
    if not isinstance(family, Qwen3VL):
        return [MediaItem(*run, tile[None]) for run, tile in zip(runs, inputs["pixel_values"][0], strict=True)]
    items = [item for kind in KINDS for item in _patches(family, inputs, kind, [r for r in runs if r[0] == kind])]
    return sorted(items, key=lambda item: item.start)


def _runs(family: Family, ids: Sequence[int]) -> Iterator[tuple[MediaKind, int, int]]:
    kinds = {getattr(family.config, f"{kind}_token_id", None): kind for kind in KINDS}
    start = 0
    for kind, run in groupby(map(kinds.get, ids)):
        length = len(list(run))
        if kind:
            yield kind, start, length
        start += length


def _patches(
    family: Qwen3VL, inputs: Mapping[str, Tensor], kind: MediaKind, runs: list[tuple[MediaKind, int, int]]
) -> list[MediaItem]:
    if not runs:
        return []
    pixels, grids = (inputs[key] for key in INPUTS[kind])
    rates = inputs.get("second_per_grid_ts") if kind == "video" else None
    merged, waiting, items, row = family.config.vision_config.spatial_merge_size**2, iter(runs), [], 0
    for (frames, height, width), seconds in zip(grids.tolist(), repeat(None) if rates is None else rates.tolist()):  # noqa: B905
        while frames:
            _, start, length = next(waiting)
            rows = length * merged
            grid = rows // (height * width), height, width
            items.append(MediaItem(kind, start, length, pixels[row : row + rows], grid, seconds))
            row, frames = row + rows, frames - grid[0]
    return items
