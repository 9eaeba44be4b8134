"""FSDP2 over the ranks that share one copy of the weights.

It is given the shard dimension alone. On a two-dimensional mesh its hook runs after its own all-reduce, so the traffic
between replicas could not be compressed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from reelrl.distributed.group import Group
from reelrl.parallel.backend import AdamW, ReadRows, Tensors
from reelrl.parallel.masters import Masters
from reelrl.parallel.split import Split


class Fsdp(Masters):
    lockstep = True

    def __init__(self, model: nn.Module, blocks: nn.ModuleList, group: Group, adam: AdamW, offload: bool) -> None:
        first = next(model.parameters())
        self._mesh = DeviceMesh.from_group(group.tensors, first.device.type)
        self._precision = MixedPrecisionPolicy(first.dtype, torch.float32, cast_forward_inputs=False)
        self._split = Split(model, blocks, self._shard)
        fully_shard(self._split, mesh=self._mesh)
        self.shapes = self._split.shapes
        self._trained: dict[str, Any] = dict(self._split.trained())
        self._split()  # FSDP2 sets itself up in the root's first call, and may move the shards then
        self._hold({name: weight.to_local() for name, weight in self._trained.items()}, group, adam, offload)
        self._gather()

    def _shard(self, unit: nn.Module) -> None:
        for weight in (weight for weight in unit.parameters() if weight.requires_grad):
            weight.data = weight.data.float()
        sharded = fully_shard(unit, mesh=self._mesh, mp_policy=self._precision, reshard_after_forward=True)
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_gradient_divide_factor(1.0)  # the losses carry their own weights

    @torch.no_grad()
    def _gather(self) -> None:
        for block, pairs in self._split.by_block():
            block.unshard()
            for (plain, _), whole in zip(pairs, block.parameters(), strict=True):
                plain.data = whole.to(plain.dtype, copy=True)
            block.reshard()

    @contextmanager
    def training(self) -> Iterator[None]:
        with self._split.in_model():
            yield
        self._gather()

    def take_gradients(self) -> Tensors:
        for carrier in self._split.carriers:
            carrier().backward()
        gradients = {}
        for name, weight in self._trained.items():
            gradients[name] = torch.zeros_like(self._weights[name]) if weight.grad is None else weight.grad.to_local()
            weight.grad = None
        return gradients

    def publish(self) -> None:
        super().publish()
        self._split()  # makes FSDP2's streams wait for the new values
        self._split.publish_carried()

    def restore(self, read: ReadRows, updates: int) -> None:
        with self.training():
            super().restore(read, updates)
