"""Qwen's vision models take media at native resolution, frames in pairs, and positions on three axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import MODEL_MAPPING
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.video_utils import VideoMetadata

from reelrl.media.geometry import Size
from reelrl.media.timeline import spread
from reelrl.models.families.base import Family
from reelrl.models.families.pixels import AS_BYTES, CHANNELS
from reelrl.models.families.qwen_tower import run_tower
from reelrl.models.features import Features
from reelrl.types import MediaKind, Medium

# VideoMetadata knows only index / fps. At this rate an index is a time in milliseconds.
CLOCK_FPS = 1000
LONE_FRAME_S = 0.5
TIME_TOKENS = 6  # about what a time such as "<12.5 seconds>" takes
INPUTS: dict[MediaKind, tuple[str, str]] = {
    "image": ("pixel_values", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
}


class Qwen3VL(Family):
    """Qwen3-VL and Qwen3.5 read the time of each pair of frames as text."""

    shares_prefix = True
    pixel_keys: Mapping[str, MediaKind] = {pixels: kind for kind, (pixels, _) in INPUTS.items()}

    def features(self, model: Any, inputs: Mapping[str, Tensor], device: torch.device) -> Features:
        return {
            kind: run_tower(model.base_model.visual, inputs[pixels], inputs[grid], self.normalisation(kind), device)
            for kind, (pixels, grid) in INPUTS.items()
            if pixels in inputs
        }

    @property
    def feature_levels(self) -> int:
        """Count Qwen3-VL's deepstack features too, which are added after the first few blocks."""
        has_deepstack = self.config.model_type == "qwen3_vl"
        return 1 + (len(self.config.vision_config.deepstack_visual_indexes) if has_deepstack else 0)

    def embed_media(self, embeddings: Tensor, places: Tensor, rows: Tensor) -> dict[str, Any]:
        inputs, deepstack = super().embed_media(embeddings, places, rows), rows.unbind(1)[1:]
        return inputs | {"visual_pos_masks": places, "deepstack_visual_embeds": deepstack} if deepstack else inputs

    def prepare_decoder(self, decoder: Any) -> None:
        if hasattr(decoder, "_deepstack_process"):
            decoder._deepstack_process = partial(_add_deepstack, decoder._deepstack_process)

    def media_positions(self, inputs: Mapping[str, Tensor]) -> Tensor:
        # transformers computes M-RoPE positions in a model's method, which reads only the configuration. Building the
        # model would change torch's default dtype for a moment, under the training thread's feet.
        model = object.__new__(MODEL_MAPPING[type(self.config)])
        vars(model)["config"] = self.config
        return model.get_rope_index(**inputs)[0][:, 0]

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions.expand(3, -1, -1)

    def _blank_inputs(self, tokens: int, pixels_per_frame: int) -> dict[str, Tensor]:
        vision = self.config.vision_config
        side = max(1, math.isqrt(pixels_per_frame) // (vision.patch_size * vision.spatial_merge_size))  # in tokens
        if (pairs := (tokens - 1) // (TIME_TOKENS + side**2 + 2)) < 1:
            return {}
        ids = self._blank_ids(self._blank_video(pairs, side**2), tokens)
        grid = torch.tensor([[pairs, side * vision.spatial_merge_size, side * vision.spatial_merge_size]])
        values = CHANNELS * vision.temporal_patch_size * vision.patch_size**2
        return {
            "input_ids": ids,
            "mm_token_type_ids": 2 * (ids == self.config.video_token_id),
            "pixel_values_videos": torch.zeros((), dtype=torch.uint8).expand(int(grid.prod()), values),
            "video_grid_thw": grid,
        }

    def _blank_video(self, pairs: int, tokens_per_pair: int) -> list[int]:
        return ([self._blank_token] * TIME_TOKENS + self._placeholder_run(tokens_per_pair)) * pairs

    def _placeholder_run(self, length: int) -> list[int]:
        config = self.config
        return [config.vision_start_token_id, *[config.video_token_id] * length, config.vision_end_token_id]

    def _medium_content(self, medium: Medium) -> list[dict[str, str]]:
        return [{"type": medium.kind}]

    def _process(self, text: str, media: Sequence[Medium], opens: bool = True) -> dict[str, Any]:
        if not media:
            return self._tokenize(text, opens)
        images = [self._resized(medium, 0) for medium in media if medium.kind == "image"]
        videos = [self._video(medium) for medium in media if medium.kind == "video"]
        arguments: dict[str, Any] = {"images": images} if images else {}
        if videos:
            arguments["videos"] = [frames for frames, _ in videos]
            arguments["videos_kwargs"] = AS_BYTES | {
                "video_metadata": [metadata for _, metadata in videos],
                "do_sample_frames": False,
                "do_resize": False,
                "cap_pixels_per_frame": False,
                "input_data_format": "channels_first",
            }
        arguments["images_kwargs"] = AS_BYTES | {"do_resize": False}
        return dict(self.processor(text=[text], return_tensors="pt", **arguments))

    def view_size(self, medium: Medium) -> Size:
        factor = self.processor.image_processor.patch_size * self.processor.image_processor.merge_size
        width, height = medium.frames[0].size
        height, width = smart_resize(height, width, factor, medium.min_pixels, medium.max_pixels)
        return width, height

    def _resized(self, medium: Medium, frame: int) -> Image.Image:
        return medium.frames[frame].resize(self.view_size(medium), Image.Resampling.BICUBIC)

    def _video(self, medium: Medium) -> tuple[np.ndarray, Any]:
        order = self._frame_order(medium)
        order += order[-1:] * (-len(order) % self.processor.video_processor.temporal_patch_size)
        times = medium.timestamps
        spacing = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else LONE_FRAME_S
        metadata = VideoMetadata(
            total_num_frames=len(order) * spacing * CLOCK_FPS,  # makes `sampled_fps` 1 / spacing
            fps=CLOCK_FPS,
            frames_indices=[round(times[i] * CLOCK_FPS) for i in order],
        )
        video = np.empty((len(order), CHANNELS, *self.view_size(medium)[::-1]), np.uint8)
        for place, frame in enumerate(order):
            video[place] = np.asarray(self._resized(medium, frame)).transpose(2, 0, 1)
        return video, metadata

    def _frame_order(self, medium: Medium) -> list[int]:
        return list(range(len(medium.frames)))


def _add_deepstack(original: Any, hidden: Tensor, where: Tensor, features: Tensor) -> Tensor:
    """Add deepstack features by index. transformers' own method takes a mask, which costs a host sync in each layer."""
    if where.dtype == torch.bool:
        return original(hidden, where, features)
    return hidden.index_add(1, where, features.to(hidden.dtype)[None])


class Qwen25VL(Qwen3VL):
    """Qwen2.5-VL reads time from its positions at one rate, so its frames have to be evenly spaced."""

    def as_seen(self, medium: Medium) -> Medium:
        if medium.kind == "video":
            frames, times = zip(
                *((medium.frames[i], medium.timestamps[i]) for i in self._frame_order(medium)), strict=True
            )
            medium = replace(medium, frames=frames, timestamps=times)
        return super().as_seen(medium)

    def _frame_order(self, medium: Medium) -> list[int]:
        return spread(medium.timestamps, len(medium.timestamps))

    def _blank_video(self, pairs: int, tokens_per_pair: int) -> list[int]:
        return self._placeholder_run(pairs * tokens_per_pair)
