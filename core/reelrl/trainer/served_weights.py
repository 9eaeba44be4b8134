"""Export the weights as a server loads them: under their names in a checkpoint, with LoRA adapters merged."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

BUCKET_BYTES = 1 << 30
FullTensor = Callable[[Tensor], Tensor]  # gathers a weight that may be sharded


def merged_buckets(model: Any, full_tensor: FullTensor, everything: bool) -> Iterator[dict[str, Tensor]]:
    """Yield all weights, or those that training changes. They come in buckets, so that few exist whole at a time."""
    layers = dict(_layers(model, ""))
    trained = {name for name, layer in layers.items() if _is_trained(layer)}
    # An engine fuses sibling projections, such as queries, keys and values, and loads the fused tensor whole.
    fused = {name.rpartition(".")[0] for name in trained if _is_linear(layers[name])}
    bucket: dict[str, Tensor] = {}
    size, seen = 0, set()
    for name, layer in layers.items():
        if not (everything or name in trained or (_is_linear(layer) and name.rpartition(".")[0] in fused)):
            continue
        for key, weight in getattr(layer, "base_layer", layer).named_parameters(recurse=False):
            if weight not in seen:  # a checkpoint has a tied weight once
                seen.add(weight)
                bucket[f"{name}.{key}".lstrip(".")] = merged = _merged(layer, key, full_tensor(weight), full_tensor)
                size += merged.nbytes
        if size >= BUCKET_BYTES:
            yield _with_checkpoint_names(model, bucket)
            bucket, size = {}, 0
    if bucket:
        yield _with_checkpoint_names(model, bucket)


def _layers(module: torch.nn.Module, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each module with its name. A layer with its adapter counts as one."""
    yield name, module
    for key, child in () if hasattr(module, "base_layer") else module.named_children():
        yield from _layers(child, f"{name}.{key}".lstrip("."))


def _is_trained(layer: Any) -> bool:
    return any(weight.requires_grad for weight in layer.parameters(recurse=hasattr(layer, "base_layer")))


def _is_linear(layer: Any) -> bool:
    return isinstance(getattr(layer, "base_layer", layer), torch.nn.Linear)


@torch.no_grad()
def _merged(layer: Any, key: str, weight: Tensor, full_tensor: FullTensor) -> Tensor:
    if key != "weight" or not hasattr(layer, "base_layer"):
        return weight
    down, up = (full_tensor(adapter["default"].weight).float() for adapter in (layer.lora_A, layer.lora_B))
    delta = up @ down * layer.scaling["default"]
    return (weight.float() + (delta.T if layer.fan_in_fan_out else delta)).to(weight.dtype)


def _with_checkpoint_names(model: Any, bucket: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, bucket).items()}
