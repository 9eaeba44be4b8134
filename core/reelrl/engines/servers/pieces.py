"""A prompt's pixels, cut up as its runs of placeholders are, so that a server has nothing to sample or resize."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, repeat

import torch
from torch import Tensor

from reelrl.models.families import Family
from reelrl.models.families.qwen import INPUTS, Qwen3VL
from reelrl.types import KINDS, MediaKind, Prompt


@dataclass(frozen=True)
class Piece:
    """An image, a SmolVLM tile, one of Qwen3's pairs of frames, or a whole Qwen2.5 video."""

    kind: MediaKind
    start: int  # of its placeholders, in the prompt's ids
    length: int
    pixels: Tensor  # as the processor gave them
    grid: tuple[int, int, int] | None = None  # Qwen's patches: in time, down and across
    seconds: float | None = None  # Qwen2.5's, from one pair of frames to the next


def cut(family: Family, prompt: Prompt) -> list[Piece]:
    if not prompt.has_media:
        return []
    runs = list(_runs(family, prompt.ids))
    if not isinstance(family, Qwen3VL):
        return [Piece(*run, tile[None]) for run, tile in zip(runs, prompt.inputs["pixel_values"][0], strict=True)]
    pieces = [piece for kind in KINDS for piece in _patches(family, prompt, kind, [r for r in runs if r[0] == kind])]
    return sorted(pieces, key=lambda piece: piece.start)


def _runs(family: Family, ids: list[int]) -> Iterator[tuple[MediaKind, int, int]]:
    kinds = {getattr(family.config, f"{kind}_token_id", None): kind for kind in KINDS}
    start = 0
    for kind, run in groupby(map(kinds.get, ids)):
        length = len(list(run))
        if kind:
            yield kind, start, length
        start += length


def _patches(family: Qwen3VL, prompt: Prompt, kind: MediaKind, runs: list[tuple[MediaKind, int, int]]) -> list[Piece]:
    if not runs:
        return []
    pixels, grids = (prompt.inputs[key] for key in INPUTS[kind])
    rates = prompt.inputs.get("second_per_grid_ts") if kind == "video" else None
    merged, waiting, pieces, row = family.config.vision_config.spatial_merge_size**2, iter(runs), [], 0
    for (left, down, across), seconds in zip(grids.tolist(), repeat(None) if rates is None else rates.tolist()):  # noqa: B905
        while left:
            _, start, length = next(waiting)
            rows = length * merged
            grid = rows // (down * across), down, across
            pieces.append(Piece(kind, start, length, pixels[row : row + rows], grid, seconds))
            row, left = row + rows, left - grid[0]
    return pieces


def normalisation(family: Family, kind: MediaKind) -> dict[str, Tensor]:
    """Qwen's patches are (bytes * scale - mean) / std."""
    processor = getattr(family.processor, f"{kind}_processor")
    values = {"mean": processor.image_mean, "std": processor.image_std, "scale": [processor.rescale_factor]}
    return {name: torch.tensor(value).view(-1, 1) for name, value in values.items()}


def unnormalised(piece: Piece, by: dict[str, Tensor]) -> Tensor:
    """[patches, channels, values]. Under the piece's own normalisation, these are bytes: a quarter of the size."""
    values = (piece.pixels.view(len(piece.pixels), len(by["mean"]), -1) * by["std"] + by["mean"]) / by["scale"]
    whole = values.round().clamp(0, 255)
    return whole.to(torch.uint8) if (values - whole).abs().max() < 0.01 else values
