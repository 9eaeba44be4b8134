"""Qwen's vision models take media at native resolution, frames in pairs, and positions on three axes."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.video_utils import VideoMetadata

from reelrl.media.geometry import Size
from reelrl.media.timeline import spread
from reelrl.models.families.base import Family
from reelrl.models.features import Features
from reelrl.types import Medium

# VideoMetadata knows only index / fps. At this rate an index is a time in milliseconds.
CLOCK_FPS = 1000
LONE_FRAME_S = 0.5
INPUTS = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}


class Qwen3VL(Family):
    """Qwen3-VL and Qwen3.5 read the time of each pair of frames as text."""

    shares_prefix = True
    pixel_keys = ("pixel_values", "pixel_values_videos")

    def features(self, model: Any, inputs: dict[str, Tensor]) -> Features:
        features = {}
        for kind, (pixels, grid) in INPUTS.items():
            if pixels in inputs:
                output = getattr(model.base_model, f"get_{kind}_features")(
                    inputs[pixels], inputs[grid], return_dict=True
                )
                features[kind] = type(output)(**{k: v for k, v in output.items() if k != "last_hidden_state"})
        return features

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
        return self._weightless_model.get_rope_index(**inputs)[0][:, 0]

    @cached_property
    def _weightless_model(self) -> Any:
        """Return the model on the meta device. transformers computes M-RoPE positions only in a model's method."""
        with torch.device("meta"):
            return self.auto_class.from_config(copy.deepcopy(self.config)).base_model

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions.expand(3, -1, -1)

    def _medium_content(self, medium: Medium) -> list[dict[str, str]]:
        return [{"type": medium.kind}]

    def _process(self, text: str, media: Sequence[Medium], opens: bool = True) -> dict[str, Any]:
        if not media:
            return self._tokenize(text, opens)
        images = [self._resized(medium)[0] for medium in media if medium.kind == "image"]
        videos = [self._video(medium) for medium in media if medium.kind == "video"]
        arguments: dict[str, Any] = {"images": images} if images else {}
        if videos:
            arguments["videos"] = [frames for frames, _ in videos]
            arguments["videos_kwargs"] = {
                "video_metadata": [metadata for _, metadata in videos],
                "do_sample_frames": False,
                "do_resize": False,
                "cap_pixels_per_frame": False,
                "input_data_format": "channels_last",
            }
        return dict(self.processor(text=[text], images_kwargs={"do_resize": False}, return_tensors="pt", **arguments))

    def view_size(self, medium: Medium) -> Size:
        factor = self.processor.image_processor.patch_size * self.processor.image_processor.merge_size
        width, height = medium.frames[0].size
        height, width = smart_resize(height, width, factor, medium.min_pixels, medium.max_pixels)
        return width, height

    def _resized(self, medium: Medium) -> list[Image.Image]:
        return [frame.resize(self.view_size(medium), Image.Resampling.BICUBIC) for frame in medium.frames]

    def _video(self, medium: Medium) -> tuple[np.ndarray, Any]:
        order = self._frame_order(medium)
        order += order[-1:] * (-len(order) % self.processor.video_processor.temporal_patch_size)
        times, frames = medium.timestamps, self._resized(medium)
        spacing = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else LONE_FRAME_S
        metadata = VideoMetadata(
            total_num_frames=len(order) * spacing * CLOCK_FPS,  # makes `sampled_fps` 1 / spacing
            fps=CLOCK_FPS,
            frames_indices=[round(times[i] * CLOCK_FPS) for i in order],
        )
        return np.stack([np.asarray(frames[i]) for i in order]), metadata

    def _frame_order(self, medium: Medium) -> list[int]:
        return list(range(len(medium.frames)))


def _add_deepstack(original: Any, hidden: Tensor, where: Tensor, features: Tensor) -> Tensor:
    """Add deepstack features by index. transformers' own method takes a mask, which costs a host sync in each layer."""
    if where.dtype == torch.bool:
        return original(hidden, where, features)
    return hidden.index_add(1, where, features.to(hidden.dtype)[None])


class Qwen25VL(Qwen3VL):
    """Qwen2.5-VL reads time from its positions at one rate, so its frames have to be evenly spaced."""

    def _frame_order(self, medium: Medium) -> list[int]:
        return spread(medium.timestamps, len(medium.timestamps))
