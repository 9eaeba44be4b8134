"""The reference is the starting model, which the KL term compares the policy with."""

from collections.abc import Iterator
from contextlib import contextmanager

from reelrl.models.policy import Policy
from reelrl.trainer.runner import ModelRunner
from reelrl.trainer.trainer import Trainer


class Reference:
    """Under LoRA, the Reference is the policy with its adapters off. Otherwise it is a whole, frozen copy."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, policy, settings = trainer, trainer.policy, trainer.settings
        self.copy = None
        if not policy.adapters:
            frozen = Policy(policy.source, policy.family, settings, trainable=False, feature_cache=policy.feature_cache)
            self.copy = ModelRunner(frozen, settings)

    @contextmanager
    def active(self) -> Iterator[ModelRunner]:
        """Yield what computes reference log-probs. With `model.offload_reference`, it is on the GPU only meanwhile."""
        if self.copy:
            self.copy.policy.to(self.copy.policy.device)
            yield self.copy
            if self.copy.settings.model.offload_reference:
                self.copy.policy.to("cpu")
        elif adapters := self._trainer.policy.adapters:
            with adapters.disabled():
                yield self._trainer
