"""The starting model, for the KL term."""

from collections.abc import Iterator
from contextlib import contextmanager

from reelrl.config import Settings
from reelrl.models.model import Policy
from reelrl.models.source import ModelSource


class Reference:
    """Under LoRA, the policy with its adapters off. Otherwise a second copy, which may wait in host memory."""

    def __init__(self, policy: Policy, source: ModelSource, settings: Settings) -> None:
        self._policy = policy
        self._offload = settings.model.offload_reference
        self._copy = None if settings.model.lora.rank else Policy(source, policy.family, settings, trainable=False)

    @contextmanager
    def active(self) -> Iterator[Policy]:
        if self._copy is None:
            with self._policy.without_adapters():
                yield self._policy
            return
        self._copy.model.to(self._policy.device)
        yield self._copy
        if self._offload:
            self._copy.model.to("cpu")
