"""The Algorithm protocol is what differs between RL and SFT."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from reelrl.algo.losses import LossFn
from reelrl.batching.examples import EpisodeIndex
from reelrl.batching.micro_batch import MiniBatch
from reelrl.compress.hooks import CompressionHooks
from reelrl.config import Settings
from reelrl.data.stream import DataSampler
from reelrl.distributed.ranks import Ranks
from reelrl.models.policy import Policy
from reelrl.runs.folder import Metrics
from reelrl.trainer.trainer import Trainer
from reelrl.types import Group, RolloutBatch, ShowProgress


@dataclass(frozen=True)
class TrainingBatch:
    """A TrainingBatch is one step's data, packed and ready for the trainer."""

    mini_batches: list[MiniBatch]
    epochs: int
    lr: float
    advantages: dict[EpisodeIndex, float] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    loss_for: Callable[[MiniBatch], LossFn] | None = None  # in place of `loss_fn`, where the loss depends on the data


@dataclass(frozen=True)
class StepRecord:
    """A StepRecord is what a step or a validation leaves in the run's folder."""

    metrics: Metrics
    trajectories: list[str]  # JSON lines


class Algorithm(Protocol):
    """An Algorithm gives the loop its data and its loss. All ranks call each method together."""

    trainer: Trainer
    trainers: list[Trainer]  # all that a checkpoint holds: that one, and PPO's critic
    loss_fn: LossFn

    def collect(self, data: DataSampler, step: int) -> RolloutBatch:
        """Draw the step's questions, and return their groups. This changes no weights, so it may be interrupted."""

    def prepare(self, groups: Sequence[Group], step: int) -> TrainingBatch:
        """Turn the groups into this rank's mini-batches."""

    def summarize(self, groups: Sequence[Group], batch: TrainingBatch, step: int) -> StepRecord:
        """End the step, and return its metrics and trajectories."""

    def validate(self, show: ShowProgress) -> StepRecord:
        """Score the current weights on `data.val`."""

    def describe(self, metrics: Metrics) -> tuple[str, float]:
        """Return a few words for the log, and the number of tokens in the step."""


def make_trainer(policy: Policy, ranks: Ranks, settings: Settings, prefix: str = "") -> Trainer:
    """Return a trainer with the hooks that the `compress` settings ask for."""
    trainer = Trainer(policy, ranks, settings, prefix)
    trainer.hooks = CompressionHooks(trainer)
    return trainer
