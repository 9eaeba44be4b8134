"""Run Qwen's vision tower on a few frames at a time, without making the host wait for the device.

A frame attends only to itself, so the pieces together give what one call on the whole video would.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, vision_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.generic import is_flash_attention_requested

from reelrl.models.families.pixels import Normalisation

PIECE_PATCHES = 16384  # the most patches in one call of the tower, unless a single frame has more
FRAME_ATTENTION = "reelrl_frames"


def run_tower(tower: Any, patches: Tensor, grids: Tensor, normalisation: Normalisation, device: torch.device) -> Any:
    """Return the tower's output for patches and grids that are on the CPU. Each field lists one tensor a piece."""
    pooled, deepstack, start = [], [], 0
    for grid in _pieces(grids):
        end = start + int(grid.prod())
        pixels = normalisation.apply(patches[start:end].to(device, non_blocking=True)).to(tower.dtype)
        output = tower(pixels, grid_thw=grid, return_dict=True, **_layout(tower, grid, device))
        pooled.append(output.pooler_output)
        deepstack.append(output.get("deepstack_features", ()))
        start = end
    fields: dict[str, Any] = {"pooler_output": pooled}
    if "deepstack_features" in output:
        fields["deepstack_features"] = [list(layer) for layer in zip(*deepstack, strict=True)]
    return type(output)(**fields)


def _pieces(grids: Tensor) -> Iterator[Tensor]:
    """Yield the grid [1, 3] of each piece, which is a run of frames of one size."""
    for (height, width), media in groupby(grids.tolist(), lambda grid: grid[1:]):
        frames, most = sum(grid[0] for grid in media), max(1, PIECE_PATCHES // (height * width))
        for first in range(0, frames, most):
            yield torch.tensor([[min(most, frames - first), height, width]])


def _layout(tower: Any, grid: Tensor, device: torch.device) -> dict[str, Any]:
    """Compute on the CPU all that the tower would derive from the grid, under the keywords by which it takes that."""
    merge = tower.spatial_merge_size
    indices = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}
    bounds = {"cu_seqlens": vision_utils.get_vision_cu_seqlens(grid)}
    options = {}
    if hasattr(tower, "window_size"):  # Qwen2.5-VL, most of whose layers attend within windows of unequal sizes
        indices["window_index"], bounds["cu_window_seqlens"] = vision_utils.get_vision_window_index(
            grid, merge, tower.window_size, tower.patch_size
        )
    else:
        indices["interp_indices"], indices["interp_weights"] = (
            vision_utils.get_vision_interpolation_indices_and_weights(
                grid, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
            )
        )
        if tower.config._attn_implementation in ("sdpa", FRAME_ATTENTION):
            tower.config._attn_implementation = FRAME_ATTENTION
            bounds["cu_seqlens"], options["equal_frames"] = bounds["cu_seqlens"][[0, -1]], int(grid[0, 0])
    if is_flash_attention_requested(tower.config):  # its kernel reads the bounds; otherwise Python does
        options |= {f"max_{name[3:-1]}": int(ends.diff().max()) for name, ends in bounds.items()}
        indices |= bounds
    return bounds | options | {name: tensor.to(device, non_blocking=True) for name, tensor in indices.items()}


def _frame_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, equal_frames: int = 1, **options: Any
) -> tuple[Tensor, None]:
    """Attend within each of the equal frames in [1, heads, patches, D] in one call, where transformers would loop."""
    query, key, value = (part[0].unflatten(1, (equal_frames, -1)).transpose(0, 1) for part in (query, key, value))
    output, _ = sdpa_attention_forward(module, query, key, value, **options)
    return output.flatten(0, 1)[None], None


AttentionInterface.register(FRAME_ATTENTION, _frame_attention)
