"""A frozen tower's outputs, kept by the content of its inputs."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Features = dict[str, Any]
ENTRY_BYTES = 4096  # about what an entry takes beside its tensors


class FeatureCache:
    """The first that fit stay. An epoch is a scan, in which making room would evict each just before its next use."""

    def __init__(self, budget: int) -> None:
        self._room, self._has_budget = budget, budget > 0
        self._kept: dict[bytes, Features] = {}

    def get(self, inputs: dict[str, Tensor], compute: Callable[[], Features]) -> Features:
        if not self._has_budget:
            return compute()
        if (key := _digest(inputs)) in self._kept:
            return self._kept[key]
        features = compute()
        size = ENTRY_BYTES + sum(leaf.nbytes for leaf in tree_leaves(features) if isinstance(leaf, Tensor))
        if size <= self._room:
            self._kept[key], self._room = features, self._room - size
        return features


def _digest(inputs: dict[str, Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(inputs.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
