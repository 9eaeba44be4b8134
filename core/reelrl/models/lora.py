"""Add LoRA adapters to a model with peft, switch them off for the reference, and merge them for an export."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from reelrl.config.schema import LoraSettings
from reelrl.errors import InputError


class Adapters:
    """Adapters wraps the linear layers of a model in place."""

    def __init__(self, model: Any, settings: LoraSettings, frozen: set[str], seed: int) -> None:
        """Adapt the layers that the settings name, but not the output layer, or one whose weight is in `frozen`."""
        from peft import LoraConfig, get_peft_model

        layers = [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
            and module is not model.get_output_embeddings()
            and f"{name}.weight" not in frozen
        ]
        targets = [name for name in layers if re.search(settings.targets or "", name)]
        if not targets:
            raise InputError(f"model.lora.targets = {settings.targets} matches no layer; names look like {layers[-1]}")
        torch.manual_seed(seed)
        pattern = "|".join(map(re.escape, targets))
        self._model = model
        self._peft = get_peft_model(
            model, LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=pattern)
        )
        self._peft.eval()

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Run the model as it was before training."""
        trained = {name for name, weight in self._model.named_parameters() if weight.requires_grad}
        with self._peft.disable_adapter():
            yield
        for name, weight in self._model.named_parameters():  # peft turns every adapter's gradients back on
            weight.requires_grad_(name in trained)

    def merge(self) -> None:
        """Add the adapters to the weights, and remove them from the model."""
        vars(self._peft.merge_and_unload()).pop("peft_config", None)
