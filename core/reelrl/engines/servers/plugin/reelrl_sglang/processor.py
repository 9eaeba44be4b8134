"""Lets SGLang take a trainer's patches, with ids that are already expanded. All other requests go on as before."""

import asyncio
import base64
import zlib
from typing import Any

import safetensors.torch
import torch
from sglang.srt.multimodal.processors.qwen_vl import QwenVLImageProcessor

SCHEME, GREETING = "reelrl:", "reelrl plugin 1"
KEYS = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}


class PatchProcessor(QwenVLImageProcessor):
    async def process_mm_data_async(
        self, image_data: Any, input_text: Any, request_obj: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if image_data and isinstance(image_data[0], str) and image_data[0].startswith(SCHEME):
            if image_data[0] == SCHEME:
                raise ValueError(GREETING)
            image_data = [await asyncio.to_thread(_processor_output, image_data)]
        return await super().process_mm_data_async(image_data, input_text, request_obj, *args, **kwargs)


def _processor_output(payloads: list[str]) -> dict[str, Any]:
    parts: dict[str, list[torch.Tensor]] = {}
    for payload in payloads:
        piece = safetensors.torch.load(zlib.decompress(base64.b64decode(payload.removeprefix(SCHEME))))
        kind = "image" if "image" in piece else "video"
        pixels = ((piece[kind] * piece["scale"] - piece["mean"]) / piece["std"]).flatten(1)
        found = dict(zip(KEYS[kind], (pixels, piece["grid"]), strict=True))
        for key, tensor in (found | ({"second_per_grid_ts": piece["seconds"]} if "seconds" in piece else {})).items():
            parts.setdefault(key, []).append(tensor)
    return {"format": "processor_output"} | {key: torch.cat(tensors) for key, tensors in parts.items()}
