"""Shard the policy with FSDP2, over the ranks that share one copy of the weights.

The mesh covers one replica only. On a two-dimensional mesh FSDP2 would do the all-reduce between replicas itself, and
that traffic could not be compressed.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from reelrl.batching.packing import padding_batch
from reelrl.distributed.group import RankGroup
from reelrl.models.loading import tower_names
from reelrl.models.policy import Policy
from reelrl.trainer.backend import OptimizerConfig, Tensors, always_run_backward
from reelrl.trainer.masters import MasterWeights


class Fsdp(MasterWeights):
    """Each block is a unit of FSDP2, and so is the policy, which holds the embeddings, the head and the vision tower.

    The tower therefore runs no collectives of its own, and may run as often as a rank's micro-batch needs it.
    """

    def __init__(self, policy: Policy, group: RankGroup, adam: OptimizerConfig, offload: bool) -> None:
        self._policy, mesh = policy, DeviceMesh.from_group(group.tensors, policy.device.type)
        precision = MixedPrecisionPolicy(policy.dtype, torch.float32, cast_forward_inputs=False)
        self._trained_tower = sorted(tower_names(policy.model) & policy.trainable_weights().keys())

        def shard(unit: nn.Module, reshard_after_forward: bool) -> Any:
            for weight in unit.parameters():
                if weight.requires_grad and weight.dtype != torch.float32:  # the shards are the master weights
                    weight.data = weight.data.float()
            sharded = fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard_after_forward)
            sharded.set_force_sum_reduction_for_comms(True)
            sharded.set_gradient_divide_factor(1.0)  # the losses carry their own weights
            return sharded

        for block in policy.blocks:
            shard(block, reshard_after_forward=True)
        self._root = shard(policy, reshard_after_forward=False)
        always_run_backward(policy.blocks)
        with torch.no_grad():  # FSDP2 sets itself up in the first forward pass, and may move the shards then
            policy(padding_batch(policy.tree_options(), policy.device))
        self.release_weights()
        self._trained = dict[str, Any](policy.trainable_weights())
        self.shapes = {name: weight.shape for name, weight in self._trained.items()}
        self._hold({name: weight.to_local() for name, weight in self._trained.items()}, group, adam, offload)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Reduce the blocks' gradients after each micro-batch, and the root's only after the last."""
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
            gradients[name] = torch.zeros_like(self._weights[name]) if weight.grad is None else weight.grad.to_local()
            weight.grad = None
        return gradients

    def full_tensor(self, weight: Any) -> Tensor:
        return weight.detach().to(self._policy.dtype).full_tensor()

    def device_tensors(self) -> Iterable[Tensor]:
        return [*super().device_tensors(), *(weight.to_local() for weight in list[Any](self._policy.parameters()))]
