"""Turn a step's scored groups into mini-batches, with their advantages and their old and reference log-probs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from reelrl.algo.advantages import Advantage, TokenValues
from reelrl.algo.plugins import Plugin
from reelrl.batching.advantages import StepAdvantages, compute_advantages, scored_episodes
from reelrl.batching.examples import EpisodeIndex, Example, build_examples
from reelrl.batching.micro_batch import LogprobOptions, flatten, with_advantages, with_values
from reelrl.errors import InputError
from reelrl.jobs.algorithm import TrainingBatch
from reelrl.jobs.critic import Critic
from reelrl.jobs.kl_reward import kl_penalties
from reelrl.jobs.placement import local_examples
from reelrl.rollout.encoding import Encoder
from reelrl.trainer.reference import Reference
from reelrl.trainer.schedule import learning_rate
from reelrl.trainer.trainer import Trainer
from reelrl.types import Group

Penalties = Mapping[EpisodeIndex, TokenValues]  # what KL in the reward takes from each token


class BatchBuilder:
    """The BatchBuilder holds what prepares a step's data: the advantage estimator, the reference and the critic."""

    def __init__(self, trainer: Trainer, encoder: Encoder, estimator: Plugin, loss: Plugin) -> None:
        self._trainer, self._encoder, self._estimator = trainer, encoder, estimator
        self._settings, objective = trainer.settings, trainer.settings.objective
        self.reference = Reference(trainer) if objective.uses_reference else None
        self.critic = Critic(trainer) if objective.advantage == "ppo" else None
        # Otherwise an episode without an advantage has no gradient, and needs no pass.
        self._needs_all_episodes = bool(
            self.reference or self.critic or objective.entropy_coef or objective.importance_normalize or loss.is_users
        )

    def build(self, groups: Sequence[Group], step: int) -> TrainingBatch:
        """Return this rank's part of the step's data. While only the critic learns, that has no mini-batches."""
        if self._settings.objective.kl_reward_coef:
            return self._build_with_kl_in_reward(groups, step)
        advantages = self._advantages(groups, {})
        batch = self._pack(groups, advantages.values, step)
        batch = replace(batch, advantages=advantages.means, metrics=batch.metrics | advantages.metrics)
        batch = self._train_critic(batch, groups, step, {})
        return self._add_logprobs(batch, step) if batch.mini_batches else batch

    def _build_with_kl_in_reward(self, groups: Sequence[Group], step: int) -> TrainingBatch:
        """Pack first, since the advantages depend on the penalties, and those on the log-probs."""
        trainer = self._trainer
        batch = self._pack(groups, dict.fromkeys(scored_episodes(groups), 0.0), step)
        batch = self._add_logprobs(batch, step, are_needed_first=True)
        penalties, kl_metrics = kl_penalties(batch.mini_batches, groups, trainer)
        advantages = self._advantages(groups, penalties)
        examples = [example for own in self._examples(groups, advantages.values) for example in own]
        blocked = trainer.policy.tree_options().blocked_ids
        batch = replace(
            batch,
            mini_batches=[with_advantages(mini_batch, examples, blocked) for mini_batch in batch.mini_batches],
            advantages=advantages.means,
            metrics=batch.metrics | kl_metrics | advantages.metrics,
        )
        batch = self._train_critic(batch, groups, step, penalties)
        if not batch.mini_batches:  # the policy's passes have begun a step, whose counts must not carry over
            trainer.hooks.end_step()
        return batch

    def _advantages(self, groups: Sequence[Group], penalties: Penalties) -> StepAdvantages:
        """Compute the advantages on one rank, so that all have the same, whatever the user's function does."""

        def compute() -> StepAdvantages:
            advantages = compute_advantages(groups, self._estimator, self._settings.objective.whiten, penalties)
            if self._settings.compress.anchor.enabled and any(map(np.ndim, advantages.values.values())):
                raise InputError(
                    f"{self._estimator.setting} gives each token an advantage, and the anchor replays one for each "
                    "episode; return one number for each episode, or turn the anchor off"
                )
            return advantages.compact()

        return self._trainer.ranks.run_on_rank0(compute)

    def _examples(self, groups: Sequence[Group], advantages: Mapping[EpisodeIndex, Advantage]) -> list[list[Example]]:
        """Return the examples of each mini-batch, on all ranks."""
        size, aggregation = self._settings.train.mini_batch, self._settings.objective.aggregation
        max_length = self._settings.rollout.max_sampled_tokens
        parts = [
            {index: value for index, value in advantages.items() if start <= index[0] < start + size}
            for start in range(0, len(groups), size)
        ]
        return [build_examples(groups, part, aggregation, max_length, not self._needs_all_episodes) for part in parts]

    def _pack(self, groups: Sequence[Group], advantages: Mapping[EpisodeIndex, Advantage], step: int) -> TrainingBatch:
        """Pack this rank's part of each mini-batch, and count the groups that are in none."""
        settings, trainer = self._settings, self._trainer
        options = LogprobOptions(settings.rollout.temperature, with_entropy=settings.objective.entropy_coef > 0)
        mini_batches, trained_groups = [], set()
        for examples in self._examples(groups, advantages):
            trained_groups |= {example.index[0] for example in examples}
            local = local_examples(examples, groups, self._encoder, trainer.ranks, trainer.policy.shared_prefix)
            mini_batches.append(trainer.pack(local, options))
        epochs, lr = settings.train.epochs_per_step, learning_rate(settings.train, step)
        return TrainingBatch(mini_batches, epochs, lr, metrics={"groups/skipped": len(groups) - len(trained_groups)})

    def _train_critic(
        self, batch: TrainingBatch, groups: Sequence[Group], step: int, penalties: Penalties
    ) -> TrainingBatch:
        """Under PPO, take the critic's optimizer steps, and give the batch the critic's advantages."""
        if not self.critic:
            return batch
        mini_batches, means, metrics = self.critic.update(batch.mini_batches, groups, step, penalties)
        mini_batches = [] if metrics["critic/warming_up"] else mini_batches
        return replace(batch, mini_batches=mini_batches, advantages=means, metrics=batch.metrics | metrics)

    def _add_logprobs(self, batch: TrainingBatch, step: int, are_needed_first: bool = False) -> TrainingBatch:
        """Begin the step's passes, and add the old and reference log-probs.

        The first mini-batch gets its old ones from its own first pass, unless they are needed before that.
        """
        trainer, hooks, objective = self._trainer, self._trainer.hooks, self._settings.objective
        mini_batches = batch.mini_batches
        hooks.begin_step(step, mini_batches, batch.epochs)
        if not objective.bypass_mode:
            on_policy = 0 if are_needed_first or objective.importance_normalize or not hooks.scores_like_training else 1
            with hooks.scoring(trainer.policy):
                old = trainer.compute_logprobs(flatten(mini_batches[on_policy:]))
            mini_batches = mini_batches[:on_policy] + with_values(mini_batches[on_policy:], old_logprobs=old)
        if self.reference:
            with self.reference.active() as reference, hooks.scoring(reference.policy):
                mini_batches = with_values(mini_batches, ref_logprobs=reference.compute_logprobs(flatten(mini_batches)))
        return replace(batch, mini_batches=mini_batches)
