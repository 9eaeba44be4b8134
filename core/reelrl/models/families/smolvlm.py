"""SmolVLM takes square tiles. Left alone, its processor enlarges each image to 2048 px and splits it into 17."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from reelrl.models.families.base import Family
from reelrl.models.families.pixels import AS_BYTES, CHANNELS
from reelrl.models.features import Features
from reelrl.types import MediaKind, Medium

PIECE_PATCHES = 16384  # the most patches in one call of the tower
CAPTION_TOKENS = 10  # about what a frame's time and the tokens around its tile take


class SmolVLM(Family):
    """This family splits an image into tiles only where the image and the pixel budget are large enough."""

    shares_prefix = True
    pixel_keys: Mapping[str, MediaKind] = {"pixel_values": "image"}

    def features(self, model: Any, inputs: Mapping[str, Tensor], device: torch.device) -> Features:
        base, tiles, pooled = model.base_model, inputs["pixel_values"][0], []
        tower, patch = base.vision_model, self.config.vision_config.patch_size
        side = tiles.shape[-1] // patch
        for piece in tiles.split(max(1, PIECE_PATCHES // side**2)):
            pixels = self.normalisation("image").apply(piece.to(device, non_blocking=True)).to(tower.dtype)
            # No tile is padded. The tower's own forward pass would read a mask from the device to find that out.
            hidden = tower.embeddings(pixels, pixels.new_ones(len(pixels), side, side, dtype=torch.bool))
            hidden = tower.post_layernorm(tower.encoder(inputs_embeds=hidden).last_hidden_state)
            pooled.append(base.connector(hidden).flatten(0, 1))
        return {"image": BaseModelOutputWithPooling(pooler_output=pooled)}

    def _blank_inputs(self, tokens: int, pixels_per_frame: int) -> dict[str, Tensor]:
        side = self._tile_side(pixels_per_frame, self.config.vision_config.image_size)
        frame = [self._blank_token] * CAPTION_TOKENS + [self.config.image_token_id] * (side // self._cell) ** 2
        if (frames := (tokens - 1) // len(frame)) < 1:
            return {}
        pixels = torch.zeros((), dtype=torch.uint8).expand(1, frames, CHANNELS, side, side)
        return {"input_ids": self._blank_ids(frame * frames, tokens), "pixel_values": pixels}

    @property
    def _cell(self) -> int:
        """Return the pixels along one token's side."""
        return self.config.vision_config.patch_size * self.config.scale_factor

    def _tile_side(self, max_pixels: int, full_side: int) -> int:
        return max(self._cell, min(full_side, math.isqrt(max_pixels)) // self._cell * self._cell)

    def _process(self, text: str, media: Sequence[Medium], opens: bool = True) -> dict[str, Any]:
        if not media:
            return self._tokenize(text, opens)
        processor = self.processor
        full = processor.image_processor.max_image_size["longest_edge"]
        # The tiles of a prompt share one tensor, so the smallest budget sets their side.
        side = self._tile_side(min(medium.max_pixels for medium in media), full)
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
                do_pad=False,  # the tiles are of one size, and padding would make them floats
                return_tensors="pt",
                **AS_BYTES,
            )
            tiles.append(output["pixel_values"])
            grid = output["rows"][0][0], output["cols"][0][0]
            tokens = processor.fake_image_token, processor.image_token, processor.global_image_token
            expanded += get_image_prompt_string(*grid, (side // self._cell) ** 2, *tokens) + after
        return self._tokenize(expanded, opens) | {"pixel_values": torch.cat(tiles, dim=1)}

    def _tiles_across(self, image: Image, max_pixels: int, side: int) -> int:
        """Return the most tiles along the longer edge that the image can fill and the budget can pay for."""
        longer, shorter = max(image.size), min(image.size)
        settings = self.processor.image_processor
        most = min(round(longer / side), settings.size["longest_edge"] // settings.max_image_size["longest_edge"])
        return max(
            (n for n in range(2, most + 1) if n * math.ceil(n * shorter / longer) * side**2 <= max_pixels), default=1
        )
