"""The reference is the starting model, without any starting adapter, which the KL term compares the policy with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reelrl.models.policy import Policy
from reelrl.trainer.runner import ModelRunner
from reelrl.trainer.trainer import Trainer


class Reference:
    """Under LoRA, the Reference is the policy with its adapters off. Otherwise it is a frozen, sharded copy."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, policy, settings, ranks = trainer, trainer.policy, trainer.settings, trainer.ranks
        self.copy = self._sharded = None
        if not policy.adapters:
            shared: dict[str, Any] = {"feature_cache": policy.feature_cache, "kernels": policy.kernels}
            self.copy = ModelRunner(
                Policy(policy.source, policy.family, settings, trainable=False, **shared), settings, ranks
            )
            if ranks.shards.size > 1:
                from reelrl.trainer.fsdp import shard_policy

                self._sharded = shard_policy(self.copy.policy, ranks.shards, settings.model.offload_reference)
            elif settings.model.offload_reference:
                self.copy.policy.to("cpu", non_blocking=True)

    @contextmanager
    def active(self) -> Iterator[ModelRunner]:
        """Yield what computes reference log-probs. With `model.offload_reference`, it is on the GPU only meanwhile."""
        if self.copy and self._sharded:
            yield self.copy
            self._sharded.reshard()
        elif self.copy:
            self.copy.policy.to(self.copy.policy.device, non_blocking=True)
            yield self.copy
            if self.copy.settings.model.offload_reference:
                self.copy.policy.to("cpu", non_blocking=True)
        elif adapters := self._trainer.policy.adapters:
            with adapters.disabled():
                yield self._trainer
