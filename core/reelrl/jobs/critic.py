"""PPO's critic gives each token its advantage, and then learns the returns."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from reelrl.algo.advantages import TokenValues
from reelrl.algo.gae import gae, mean_and_deviation, moments
from reelrl.algo.losses import value_loss
from reelrl.batching.examples import EpisodeIndex
from reelrl.batching.micro_batch import MiniBatch, flatten, split_by_example, with_values
from reelrl.config import Settings
from reelrl.config.schema import CompressSettings
from reelrl.jobs.algorithm import make_trainer
from reelrl.models.value import ValueModel
from reelrl.runs.folder import Metrics
from reelrl.trainer.trainer import Trainer
from reelrl.types import Group


def _critic_settings(settings: Settings) -> Settings:
    """Return the run's settings with the critic's optimizer, and without activation compression."""
    train = settings.train.model_copy(update=settings.critic.model_dump(include={"weight_decay", "max_grad_norm"}))
    return settings.model_copy(
        update={"train": train, "compress": CompressSettings(gradients=settings.compress.gradients)}
    )


class Critic:
    """The Critic is a second trainer, which runs on the same micro-batches as the policy's."""

    def __init__(self, policy_trainer: Trainer) -> None:
        settings, self._ranks = policy_trainer.settings, policy_trainer.ranks
        self._settings, self._epochs = settings.critic, settings.train.epochs_per_step
        model = ValueModel(policy_trainer.policy, settings)
        self.trainer = make_trainer(model, self._ranks, _critic_settings(settings), prefix="critic_")

    def update(
        self,
        mini_batches: list[MiniBatch],
        groups: Sequence[Group],
        step: int,
        penalties: Mapping[EpisodeIndex, TokenValues],
    ) -> tuple[list[MiniBatch], dict[EpisodeIndex, float], Metrics]:
        """Train the critic. Return the mini-batches with advantages, each episode's mean advantage, and metrics.

        `penalties` are taken from each token's reward.
        """
        trainer, settings = self.trainer, self._settings
        mini_batches, means, metrics = self._estimate(mini_batches, groups, penalties)
        # Counted from the critic's own start, which in a branch is not the run's.
        metrics["warming_up"] = int(trainer.updates < settings.warmup_steps * len(mini_batches) * self._epochs)
        trainer.hooks.begin_step(step, mini_batches, self._epochs)
        for mini_batch in mini_batches * self._epochs:
            trainer.forward_backward(mini_batch, partial(value_loss, clip=settings.clip))
            trainer.optimizer_step(settings.lr)
        metrics |= trainer.end_step(step)
        return mini_batches, means, {f"critic/{key}": value for key, value in metrics.items()}

    def _estimate(
        self, mini_batches: list[MiniBatch], groups: Sequence[Group], penalties: Mapping[EpisodeIndex, TokenValues]
    ) -> tuple[list[MiniBatch], dict[EpisodeIndex, float], Metrics]:
        """Add values, returns and advantages. The advantages are whitened over the whole step, on all ranks.

        Each branch of an episode is a sequence that ends in the episode's reward.
        """
        batches, world, settings = flatten(mini_batches), self._ranks.world, self._settings
        old_values = self.trainer.compute_logprobs(batches)
        indices, raw, returns, blocked = [], [], [], self.trainer.policy.tree_options().blocked_ids
        for example, values in split_by_example(batches, old_values):
            reward = groups[example.index[0]].episodes[example.index[1]].reward.value or 0
            indices.append(example.index)
            own = penalties[example.index][example.token_indices][example.has_loss(blocked)] if penalties else 0.0
            penalty = torch.tensor(own)
            raw.append(gae(values, reward, settings.gamma, settings.lam, penalty))
            returns.append(raw[-1] + values)
        mean, deviation = mean_and_deviation(world.all_gather_object(moments(raw)))
        mean_return, spread = mean_and_deviation(world.all_gather_object(moments(returns)))
        advantages = [(own - mean) / deviation for own in raw]

        def by_micro_batch(by_example: list[Tensor]) -> Sequence[Tensor]:
            joined = self.trainer.policy.to_device(torch.cat([torch.zeros(0), *by_example]))
            return joined.split([sum(batch.lengths) for batch in batches]) if batches else []

        mini_batches = with_values(
            mini_batches, old_values=old_values, returns=by_micro_batch(returns), advantages=by_micro_batch(advantages)
        )
        by_episode: dict[EpisodeIndex, list[Tensor]] = {}
        for index, branch in zip(indices, advantages, strict=True):
            by_episode.setdefault(index, []).append(branch)
        local = {index: float(torch.cat(branches).mean()) for index, branches in by_episode.items()}
        means = {index: value for own in world.all_gather_object(local) for index, value in own.items()}
        return mini_batches, means, {"value": mean_return - mean, "explained_variance": 1 - (deviation / spread) ** 2}
