"""Shard the policy with FSDP2, over the ranks that share one copy of the weights.

The mesh covers one replica only. On a two-dimensional mesh FSDP2 would do the all-reduce between replicas itself, and
that traffic could not be compressed.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from reelrl.batching.packing import padding_batch
from reelrl.distributed.group import RankGroup
from reelrl.models.head import SCORE_METHOD
from reelrl.models.loading import tower_names
from reelrl.models.policy import Policy
from reelrl.trainer.backend import OptimizerConfig, Tensors, always_run_backward
from reelrl.trainer.masters import AdamWBackend, MasterAdamW


def shard_policy(policy: Policy, group: RankGroup, offload: bool = False) -> Any:
    """Make FSDP2 units of the blocks, the embedding and the output layer, and return the root unit.

    The root is the policy, which keeps the vision tower. So the tower runs no collectives of its own, and may run as
    often as a rank's micro-batch needs it. With `offload`, the shards stay in host memory.
    """
    mesh = DeviceMesh.from_group(group.tensors, policy.device.type)
    precision = MixedPrecisionPolicy(policy.dtype, torch.float32, cast_forward_inputs=False)
    where = CPUOffloadPolicy() if offload and policy.device.type == "cuda" else OffloadPolicy()

    def shard(unit: nn.Module, reshard_after_forward: bool) -> Any:
        for weight in unit.parameters():
            if weight.requires_grad and weight.dtype != torch.float32:  # the shards are the master weights
                weight.data = weight.data.float()
        sharded = fully_shard(
            unit, mesh=mesh, mp_policy=precision, offload_policy=where, reshard_after_forward=reshard_after_forward
        )
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_gradient_divide_factor(1.0)  # the losses carry their own weights
        return sharded

    for block in policy.blocks:
        shard(block, reshard_after_forward=True)
    embedding, output = policy.model.get_input_embeddings(), policy.model.get_output_embeddings()
    # Tied weights can't be in two units, and a model's own forward pass may call its embedding any number of times.
    if policy.shared_prefix and embedding.weight is not output.weight:
        shard(embedding, reshard_after_forward=True)
        if hasattr(output, SCORE_METHOD):  # a critic's output layer is tiny, and stays in the root
            register_fsdp_forward_method(shard(output, reshard_after_forward=True), SCORE_METHOD)
    return shard(policy, reshard_after_forward=False)


class Fsdp(AdamWBackend):
    """Fsdp is the back end whose float32 master weights are FSDP2's shards."""

    def __init__(self, policy: Policy, group: RankGroup, adam: OptimizerConfig, offload: bool) -> None:
        self._trained_tower = sorted(tower_names(policy.model) & policy.trainable_weights().keys())
        self._policy, self._root = policy, shard_policy(policy, group)
        always_run_backward(policy.blocks)
        with torch.no_grad():  # FSDP2 sets itself up in the first forward pass, and may move the shards then
            policy(padding_batch(policy.tree_options(), policy.device))
        self.release_weights()
        self._trained = dict[str, Any](policy.trainable_weights())
        shapes = {name: weight.shape for name, weight in self._trained.items()}
        self._rows = {name: weight.to_local().detach() for name, weight in self._trained.items()}
        super().__init__(shapes, MasterAdamW(self._rows, shapes, group, adam, offload))

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Reduce the root's gradient after the last micro-batch, and the others after each.

        Holding those back would take 4 bytes for every weight of the model on each rank.
        """
        self._root.set_requires_gradient_sync(is_last, recurse=False)
        self._root.set_reshard_after_backward(is_last, recurse=False)
        # FSDP2 reduces only weights that have a gradient, and a rank without media has none for the tower.
        for weight in map(self._policy.model.get_parameter, self._trained_tower):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        loss.backward()

    def release_weights(self) -> None:
        self._root.reshard()

    def take_gradients(self) -> Tensors:
        gradients = {}
        for name, weight in self._trained.items():
            gradients[name] = torch.zeros_like(self._rows[name]) if weight.grad is None else weight.grad.to_local()
            weight.grad = None
        return gradients

    def full_tensor(self, weight: Any) -> Tensor:
        return weight.detach().to(self._policy.dtype).full_tensor()

    def device_tensors(self) -> Iterable[Tensor]:
        return [*super().device_tensors(), *(weight.to_local() for weight in list[Any](self._policy.parameters()))]
