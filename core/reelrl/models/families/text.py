"""Encode questions for text-only causal models."""

from typing import Any

from transformers import AutoModelForCausalLM

from reelrl.models.attention import LINEAR, SLIDING, layer_types
from reelrl.models.families.base import Family


class TextOnly(Family):
    """A text model shares prefixes if all its layers are of kinds that can follow a token tree."""

    auto_class = AutoModelForCausalLM
    sees_media = False

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        known = {"full_attention", SLIDING} | ({LINEAR} if config.model_type.startswith("qwen3_5") else set())
        self.shares_prefix = set(layer_types(config)) <= known
