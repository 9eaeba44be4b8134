"""Let SGLang take the trainer's pixel patches, with input ids whose placeholders are already expanded."""

import asyncio
import base64
import zlib
from typing import Any

import safetensors.torch
import torch
from sglang.srt.multimodal.processors.qwen_vl import QwenVLImageProcessor

SCHEME, HANDSHAKE = "reelrl:", "reelrl plugin 1"
KEYS = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}


class PatchProcessor(QwenVLImageProcessor):
    """The PatchProcessor decodes media that start with `reelrl:`, and leaves all other requests to SGLang."""

    async def process_mm_data_async(
        self, image_data: Any, input_text: Any, request_obj: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if image_data and isinstance(image_data[0], str) and image_data[0].startswith(SCHEME):
            if image_data[0] == SCHEME:  # the trainer detects the plugin by this error
                raise ValueError(HANDSHAKE)
            image_data = [await asyncio.to_thread(_processor_output, image_data)]
        return await super().process_mm_data_async(image_data, input_text, request_obj, *args, **kwargs)


def _processor_output(payloads: list[str]) -> dict[str, Any]:
    """Normalise and join the payloads' patches, as Qwen's own processor would return them."""
    parts: dict[str, list[torch.Tensor]] = {}
    for payload in payloads:
        item = safetensors.torch.load(zlib.decompress(base64.b64decode(payload.removeprefix(SCHEME))))
        kind = "image" if "image" in item else "video"
        pixels = ((item[kind] * item["scale"] - item["mean"]) / item["std"]).flatten(1)
        fields = dict(zip(KEYS[kind], (pixels, item["grid"]), strict=True))
        for key, tensor in (fields | ({"second_per_grid_ts": item["seconds"]} if "seconds" in item else {})).items():
            parts.setdefault(key, []).append(tensor)
    return {"format": "processor_output"} | {key: torch.cat(tensors) for key, tensors in parts.items()}
