"""Qwen's vision models: native resolution, frames in pairs, and three-axis rotary positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.video_utils import VideoMetadata

from reelrl.media.geometry import Size
from reelrl.media.timeline import spread
from reelrl.models.families.base import Family
from reelrl.types import Medium

# VideoMetadata knows only index / fps. At this rate an index is a time in milliseconds.
CLOCK_FPS = 1000
LONE_FRAME_S = 0.5
INPUTS = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}


class Qwen3VL(Family):
    """Qwen3-VL and Qwen3.5, which read each pair of frames' time as text."""

    shares_prefix = True
    pixel_keys = ("pixel_values", "pixel_values_videos")

    def features(self, model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
        features = {}
        for kind, (pixels, grid) in INPUTS.items():
            if pixels in inputs:
                output = getattr(model.base_model, f"get_{kind}_features")(
                    inputs[pixels], inputs[grid], return_dict=True
                )
                features[kind] = type(output)(**{k: v for k, v in output.items() if k != "last_hidden_state"})
        return features

    def positions(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        # Left to itself, the model would use the offset that it stored for whichever prompt it saw last.
        if "mm_token_type_ids" not in inputs:
            return super().positions(model, inputs).expand(3, -1, -1)
        return model.base_model.get_rope_index(**inputs)[0]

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


class Qwen25VL(Qwen3VL):
    """Qwen2.5-VL, which reads time from its positions at one rate, so that frames have to be evenly spaced."""

    def _frame_order(self, medium: Medium) -> list[int]:
        return spread(medium.timestamps, len(medium.timestamps))
