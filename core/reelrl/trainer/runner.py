"""Run micro-batches through a model without training it, and stream its weights to an engine."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from reelrl.batching.examples import Example
from reelrl.batching.micro_batch import LogprobOptions, MicroBatch, MiniBatch
from reelrl.batching.packing import pack
from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import WeightUpdate
from reelrl.models.policy import Policy
from reelrl.trainer.passes import plan_passes
from reelrl.trainer.served_weights import merged_buckets


class ModelRunner:
    """A ModelRunner computes log-probs, as the reference model and `reelrl eval` do. Trainer extends it."""

    def __init__(self, policy: Policy, settings: Settings, ranks: Ranks | None = None) -> None:
        """Without `ranks`, this rank runs its micro-batches alone, on whole weights."""
        self.policy, self.settings, self.ranks = policy, settings, ranks or Ranks()
        self.updates = 0  # optimizer steps that have changed the weights

    def pack(self, examples: Sequence[Example], options: LogprobOptions) -> MiniBatch:
        """Pack this rank's examples into micro-batches for this model."""
        tree = self.policy.tree_options(self._shares_replies)
        budget = self.settings.train.micro_batch_tokens * self.ranks.sequence.size
        return MiniBatch(tuple(examples), tuple(pack(examples, budget, tree, options, self.policy.device)))

    @torch.no_grad()
    def compute_logprobs(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Return the log-probs [L] of each micro-batch, on the device. For a critic, they are its values."""
        results = ((each.own, self.policy(each.inputs)[0]) for each in plan_passes(self.policy, self.ranks, batches))
        return [logprobs for own, logprobs in results if own]

    def weights(self) -> WeightUpdate:
        """Return a handle from which an engine can read the weights, until the next optimizer step."""

        def parameters() -> Iterator[tuple[str, Tensor]]:
            return ((name, self._full_tensor(weight)) for name, weight in self.policy.model.named_parameters())

        return WeightUpdate(self.updates, parameters, partial(merged_buckets, self.policy.model, self._full_tensor))

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Move this runner's tensors to host memory, while a server uses its GPU.

        Only the storages move, so weights, shards and moments stay the objects that the back end knows.
        """
        held = (t.untyped_storage() for t in self.device_tensors() if t.device.type == self.policy.device.type)
        copies = []
        try:
            for storage in held:
                if storage.nbytes() and storage.resizable():  # one that several tensors share is empty by now
                    copies.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
                    storage.resize_(0)
            torch.cuda.empty_cache()
            yield
        finally:
            while copies:
                storage, copy = copies.pop()
                storage.resize_(copy.nbytes())
                storage.copy_(copy)

    @property
    def _shares_replies(self) -> bool:
        return True

    def _full_tensor(self, weight: Tensor) -> Tensor:
        return weight.detach()

    def device_tensors(self) -> Iterable[Tensor]:
        return [weight.to_local() if isinstance(weight, DTensor) else weight for weight in self.policy.parameters()]
