"""Add LoRA adapters to a model with peft, switch them off for the reference, and merge them for an export."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from reelrl.config.schema import LoraSettings
from reelrl.errors import InputError, count

_KINDS: dict[tuple[type, ...], str] = {
    (torch.nn.Embedding,): "embeddings",
    (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d): "convolutions",
    (torch.nn.Linear, Conv1D): "linear layers outside model.lora.targets",
}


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
        self._model, self._frozen = model, frozen
        self._peft = get_peft_model(
            model, LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=pattern)
        )
        self._peft.eval()

    def describe(self) -> str:
        """Say in one line how many layers have adapters, and which weights have none and so never change."""
        adapted, total, left_out, counted = 0, 0, dict[str, dict[str, int]](), set[torch.Tensor]()
        for path, module in self._model.named_modules():
            adapted += path.endswith(".base_layer")
            for name, weight in module.named_parameters(recurse=False) if ".lora_" not in path else ():
                total += (size := 0 if weight in counted else weight.numel())
                counted.add(weight)
                if not path.endswith(".base_layer"):
                    kind, label = self._kind_of(path, module, name)
                    sizes = left_out.setdefault(kind, {})
                    sizes[label] = sizes.get(label, 0) + size
        ranked = sorted(left_out.items(), key=lambda item: -sum(item[1].values()))
        kinds = [f"{kind} ({', '.join(sizes)})" if any(sizes) else kind for kind, sizes in ranked]
        share = sum(size for sizes in left_out.values() for size in sizes.values()) / total
        return f"LoRA adapts {count(adapted, 'layer')}, and leaves out {share:.1%} of the weights: {', '.join(kinds)}"

    def _kind_of(self, path: str, module: torch.nn.Module, weight: str) -> tuple[str, str]:
        """Return the kind of a weight without an adapter, and the name to list it under, if that tells more."""
        layer = next((part for part in reversed(path.split(".")) if not part.isdigit()), "")
        if f"{path}.{weight}" in self._frozen:
            return "the frozen vision tower", ""
        if module is self._model.get_output_embeddings():
            return "the output layer", layer
        if "norm" in type(module).__name__.lower():
            return "norms", ""
        if "experts" in layer:
            return "fused experts", f"{layer}.{weight}"
        for types, kind in _KINDS.items():
            if isinstance(module, types):
                return kind, layer
        return "other weights", f"{layer}.{weight}"

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Run the model as it was before training."""
        trained = {name for name, weight in self._model.named_parameters() if weight.requires_grad}
        with self._peft.disable_adapter():
            yield
        for name, weight in self._model.named_parameters():  # peft turns every adapter's gradients back on
            weight.requires_grad_(name in trained)

    def merged(self, weights: Mapping[str, Callable[[], torch.Tensor]]) -> dict[str, Callable[[], torch.Tensor]]:
        """Take functions that read each weight, and return those for the model with the adapters added in."""

        def read(path: str, layer: Any) -> torch.Tensor:
            update = weights[f"{path}.lora_B.default.weight"]() @ weights[f"{path}.lora_A.default.weight"]()
            update = (update.T if layer.fan_in_fan_out else update) * layer.scaling["default"]
            return weights[f"{path}.base_layer.weight"]().float() + update

        plain = {name.replace(".base_layer.", "."): own for name, own in weights.items() if ".lora_" not in name}
        layers = [(path, layer) for path, layer in self._model.named_modules() if hasattr(layer, "base_layer")]
        return plain | {f"{path}.weight": partial(read, path, layer) for path, layer in layers}
