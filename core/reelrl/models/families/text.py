"""Text-only causal models."""

from collections.abc import Sequence
from typing import Any

from transformers import AutoModelForCausalLM

from reelrl.models.cache import can_share
from reelrl.models.families.base import Family
from reelrl.types import Medium


class TextOnly(Family):
    auto_class = AutoModelForCausalLM
    sees_media = False

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        self.shares_prefix = can_share(config)

    def _content(self, parts: Sequence[str | int], media: Sequence[Medium]) -> str:
        return "".join(map(str, parts))
