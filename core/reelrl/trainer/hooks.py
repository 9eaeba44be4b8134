"""Hooks are the points at which other code, such as compression, may act on the trainer."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from reelrl.batching.micro_batch import MiniBatch
from reelrl.distributed.checkpoint_shards import Shard, ShardReader
from reelrl.distributed.ranks import Ranks
from reelrl.models.policy import Policy
from reelrl.trainer.backend import Tensors


class TrainerHooks:
    """These default hooks sum the gradients over the replicas, and do nothing else."""

    share_replies = True  # whether equal replies may be computed once

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def begin_step(self, step: int, mini_batches: Sequence[MiniBatch], epochs: int) -> None:
        """Act before any of the step's passes."""

    @property
    def scores_like_training(self) -> bool:
        """Return whether `scoring` and `training` give the same log-probs, so that one can stand in for the other."""
        return True

    def scoring(self, policy: Policy) -> AbstractContextManager[None]:
        """Wrap the passes that compute old or reference log-probs with this model."""
        return nullcontext()

    def training(self, mini_batch: MiniBatch) -> AbstractContextManager[None]:
        """Wrap the forward and backward passes for one optimizer step."""
        return nullcontext()

    def reduce_gradients(self, gradients: Tensors) -> None:
        """Replace this replica's part of the gradient with the gradient that all replicas will apply."""
        self._ranks.replicas.all_reduce(list(gradients.values()))

    def end_step(self) -> dict[str, float]:
        """Act after the step's last optimizer step, and return metrics."""
        return {}

    def device_tensors(self) -> Iterable[Tensor]:
        """Return the hooks' large tensors, which are offloaded with the trainer's."""
        return ()

    def state(self) -> Iterable[Shard]:
        """Return this rank's part of the hooks' state, for a checkpoint."""
        return ()

    def load_state(self, reader: ShardReader, saved_settings: dict[str, Any]) -> None:
        """Restore what `state` gave in a run that had these settings."""
