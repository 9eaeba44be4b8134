"""Add LoRA adapters to a model with peft, switch them off for the reference, and merge them for an export."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from reelrl.config.schema import LoraSettings
from reelrl.errors import InputError, brief, count
from reelrl.models.adapter_files import KEY, WEIGHTS, StoredAdapter, find_adapter

PEFT_PREFIX = "base_model.model."  # of each name in an adapter's file
_KINDS: dict[tuple[type, ...], str] = {
    (torch.nn.Embedding,): "embeddings",
    (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d): "convolutions",
    (torch.nn.Linear, Conv1D): "linear layers outside model.lora.targets",
}
log = logging.getLogger(__name__)


class Adapters:
    """Adapters wraps the linear layers of a model in place."""

    def __init__(self, model: Any, settings: LoraSettings, frozen: set[str], seed: int) -> None:
        """Add the stored adapter that the settings name, or else new ones to layers whose weights are not `frozen`."""
        from peft import LoraConfig, get_peft_model

        self._model, self._frozen = model, frozen
        is_meta = next(model.parameters()).is_meta
        layers = [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
        ]
        torch.manual_seed(seed)
        if stored := find_adapter(settings, weights=not is_meta):
            _warn_if_overruled(settings, stored)
            self._add_stored(stored, layers, with_weights=not is_meta)
            return
        layers = [name for name in layers if f"{name}.weight" not in frozen]
        targets = [name for name in layers if re.search(settings.targets or "", name)]
        if not targets:
            raise InputError(f"model.lora.targets = {settings.targets} matches no layer; names look like {layers[-1]}")
        pattern = "|".join(map(re.escape, targets))
        get_peft_model(model, LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=pattern)).eval()

    def _add_stored(self, stored: StoredAdapter, linear_layers: list[str], with_weights: bool) -> None:
        """Add a stored adapter, and refuse it unless its weights and the model's new ones match one for one."""
        from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

        def misfit(problem: str) -> InputError:
            remedy = "give the model that it was trained on as model.path"
            return InputError(f"{KEY}: {stored.name} does not fit the model ({problem}); {remedy}")

        try:
            wrapped = get_peft_model(self._model, LoraConfig(**stored.options)).eval()
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise misfit(brief(error)) from error
        for name in sorted(self._layers().keys() - set(linear_layers)):
            raise InputError(
                f"{KEY}: {stored.name} adapts {name}, and only linear layers before the output layer can go on "
                "training; merge it with peft's merge_and_unload, and give the result as model.path"
            )
        if not with_weights:
            return
        try:
            loaded = set_peft_model_state_dict(wrapped, self._renamed(load_file(stored.folder / WEIGHTS)))
        except SafetensorError as error:
            raise InputError(f"{KEY}: {stored.folder / WEIGHTS} is damaged ({brief(error)}); copy it again") from error
        except RuntimeError as error:  # torch lists each weight of another shape on a line of its own
            raise misfit(str(error).splitlines()[-1].strip().rstrip(".")) from error
        for name in loaded.unexpected_keys:
            raise misfit(f"the model has no place for {name}")
        for name in (name for name in loaded.missing_keys if ".lora_" in name):
            raise misfit(f"it lacks {name}")

    def _renamed(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Give the layers of an adapter from transformers 4 the names that they have now. peft misses Qwen2.5-VL's."""
        renamings = [each for each in get_model_conversion_mapping(self._model) if isinstance(each, WeightRenaming)]
        layers, renamed = self._layers(), {}
        for key, tensor in tensors.items():
            name = key.removeprefix(PEFT_PREFIX)
            is_current = name.partition(".lora_")[0] in layers
            renamed[PEFT_PREFIX + (name if is_current else rename_source_key(name, renamings, [])[0])] = tensor
        return renamed

    def _layers(self) -> dict[str, Any]:
        """Return the layers that have an adapter, by their paths."""
        return {path: layer for path, layer in self._model.named_modules() if hasattr(layer, "base_layer")}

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
        """Run the model without the adapters that train. A frozen one stays, as a frozen tower's outputs are cached."""
        trained = {name for name, weight in self._model.named_parameters() if weight.requires_grad}
        layers = [layer for layer in self._layers().values() if any(w.requires_grad for w in layer.parameters())]
        for layer in layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in layers:
                layer.enable_adapters(True)
            for name, weight in self._model.named_parameters():  # peft turns on both matrices' gradients
                weight.requires_grad_(name in trained)

    def merged(self, weights: Mapping[str, Callable[[], torch.Tensor]]) -> dict[str, Callable[[], torch.Tensor]]:
        """Take functions that read each weight, and return those for the model with the adapters added in."""

        def read(path: str, layer: Any) -> torch.Tensor:
            update = weights[f"{path}.lora_B.default.weight"]() @ weights[f"{path}.lora_A.default.weight"]()
            update = (update.T if layer.fan_in_fan_out else update) * layer.scaling["default"]
            return weights[f"{path}.base_layer.weight"]().float() + update

        plain = {name.replace(".base_layer.", "."): own for name, own in weights.items() if ".lora_" not in name}
        return plain | {f"{path}.weight": partial(read, path, layer) for path, layer in self._layers().items()}


def _warn_if_overruled(settings: LoraSettings, stored: StoredAdapter) -> None:
    given = settings.model_dump(include={"rank", "alpha", "targets"}, exclude_defaults=True)
    own = {"rank": stored.options.get("r"), "alpha": stored.options.get("lora_alpha")}
    for key in (key for key, value in given.items() if value != own.get(key)):
        log.warning(f"model.lora.{key} is not used, because {stored.name} has its own")
