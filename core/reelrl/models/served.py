"""The weights as an inference engine loads them: under their names in a checkpoint, with adapters merged."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from reelrl.models.model import Policy

BUCKET_BYTES = 1 << 30


def served_weights(policy: Policy, whole: bool) -> Iterator[dict[str, Tensor]]:
    """All of them, or those that training changes. They come in buckets, so that few merged ones exist at a time."""
    layers = dict(_layers(policy.model, ""))
    trained = {name for name, layer in layers.items() if _is_trained(layer)}
    # An engine joins neighbours, such as queries, keys and values, into one tensor, which it loads whole.
    joined = {name.rpartition(".")[0] for name in trained if _is_linear(layers[name])}
    bucket: dict[str, Tensor] = {}
    size, seen = 0, set()
    for name, layer in layers.items():
        if not (whole or name in trained or (_is_linear(layer) and name.rpartition(".")[0] in joined)):
            continue
        for key, weight in getattr(layer, "base_layer", layer).named_parameters(recurse=False):
            if id(weight) not in seen:  # a checkpoint has a tied weight once
                seen.add(id(weight))
                bucket[f"{name}.{key}".lstrip(".")] = _merged(layer, key, weight)
                size += weight.nbytes
        if size >= BUCKET_BYTES:
            yield _renamed(policy, bucket)
            bucket, size = {}, 0
    if bucket:
        yield _renamed(policy, bucket)


def _layers(module: torch.nn.Module, name: str) -> Iterator[tuple[str, Any]]:
    """An adapted layer counts as one."""
    yield name, module
    for key, child in () if hasattr(module, "base_layer") else module.named_children():
        yield from _layers(child, f"{name}.{key}".lstrip("."))


def _is_trained(layer: Any) -> bool:
    return any(weight.requires_grad for weight in layer.parameters(recurse=hasattr(layer, "base_layer")))


def _is_linear(layer: Any) -> bool:
    return isinstance(getattr(layer, "base_layer", layer), torch.nn.Linear)


@torch.no_grad()
def _merged(layer: Any, key: str, weight: Tensor) -> Tensor:
    if key != "weight" or not hasattr(layer, "base_layer"):
        return weight.detach()
    return (weight.float() + layer.get_delta_weight("default").float()).to(weight.dtype)


def _renamed(policy: Policy, bucket: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(policy.model, bucket).items()}
