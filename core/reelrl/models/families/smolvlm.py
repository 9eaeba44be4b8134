"""SmolVLM takes square tiles. Left alone, its processor enlarges each image to 2048 px and splits it into 17."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from reelrl.models.families.base import Family
from reelrl.models.features import Features
from reelrl.types import Medium


class SmolVLM(Family):
    """This family splits an image into tiles only where the image and the pixel budget are large enough."""

    shares_prefix = True
    pixel_keys = ("pixel_values",)

    def features(self, model: Any, inputs: dict[str, Tensor]) -> Features:
        output = model.base_model.get_image_features(inputs["pixel_values"], return_dict=True)
        return {"image": BaseModelOutputWithPooling(pooler_output=output.pooler_output)}

    def _process(self, text: str, media: Sequence[Medium], opens: bool = True) -> dict[str, Any]:
        if not media:
            return self._tokenize(text, opens)
        processor = self.processor
        cell = self.config.vision_config.patch_size * self.config.scale_factor  # pixels along one token's side
        full = processor.image_processor.max_image_size["longest_edge"]
        # The tiles of a prompt share one tensor, so the smallest budget sets their side.
        side = max(cell, min(full, math.isqrt(min(medium.max_pixels for medium in media))) // cell * cell)
        frames = [(medium, frame) for medium in media for frame in medium.frames]
        expanded, *following = text.split(processor.image_token)
        if len(following) != len(frames):
            raise ValueError(f"its chat template gives {len(following)} image tokens for {len(frames)} images")
        tiles = []
        for (medium, frame), after in zip(frames, following, strict=True):
            across = self._tiles_across(frame, medium.max_pixels, side) if medium.kind == "image" else 1
            output = processor.image_processor(
                [[frame]],
                size={"longest_edge": across * side},
                max_image_size={"longest_edge": side},
                do_image_splitting=across > 1,
                return_row_col_info=True,
                return_tensors="pt",
            )
            tiles.append(output["pixel_values"])
            grid = output["rows"][0][0], output["cols"][0][0]
            tokens = processor.fake_image_token, processor.image_token, processor.global_image_token
            expanded += get_image_prompt_string(*grid, (side // cell) ** 2, *tokens) + after
        return self._tokenize(expanded, opens) | {"pixel_values": torch.cat(tiles, dim=1)}

    def _tiles_across(self, image: Image, max_pixels: int, side: int) -> int:
        """Return the most tiles along the longer edge that the image can fill and the budget can pay for."""
        longer, shorter = max(image.size), min(image.size)
        settings = self.processor.image_processor
        most = min(round(longer / side), settings.size["longest_edge"] // settings.max_image_size["longest_edge"])
        return max(
            (n for n in range(2, most + 1) if n * math.ceil(n * shorter / longer) * side**2 <= max_pixels), default=1
        )
