"""RL samples and scores groups of episodes, and trains on their advantages."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from reelrl.algo.advantages import Advantage, TokenValues
from reelrl.algo.corrections import with_sample_size
from reelrl.algo.filtering import is_filtered
from reelrl.algo.plugins import built_in
from reelrl.batching.advantages import StepAdvantages, compute_advantages, scored_episodes
from reelrl.batching.examples import EpisodeIndex, Example, build_examples
from reelrl.batching.micro_batch import (
    LogprobOptions,
    MiniBatch,
    flatten,
    split_by_example,
    with_advantages,
    with_values,
)
from reelrl.checks.inputs import Inputs
from reelrl.data.stream import DataSampler
from reelrl.errors import InputError
from reelrl.jobs.algorithm import StepRecord, TrainingBatch, make_trainer
from reelrl.jobs.critic import Critic
from reelrl.jobs.incidents import check_error_rate, draw_usable, stop_early
from reelrl.jobs.kl_reward import kl_penalties
from reelrl.jobs.metrics import ToolCounts, number_text, rollout_metrics
from reelrl.jobs.placement import local_examples
from reelrl.jobs.rl_loss import RLLoss
from reelrl.jobs.rollout_worker import RolloutWorker
from reelrl.runs.folder import Metrics
from reelrl.runs.trajectories import trajectory
from reelrl.trainer.reference import Reference
from reelrl.trainer.schedule import learning_rate
from reelrl.types import Group, RolloutBatch, ShowProgress

_NO_UPDATE: Metrics = {"loss": 0.0, "grad_norm": 0.0, "lr": 0.0, "comm/bytes_sent": 0, "comm/bytes_dense": 0}


class RLAlgorithm:
    """RLAlgorithm is the Algorithm of `reelrl train`: GRPO and its relatives, or PPO with a critic."""

    def __init__(self, inputs: Inputs, worker: RolloutWorker) -> None:
        self._worker, self._settings, objective = worker, inputs.settings, inputs.settings.objective
        advantage, loss = (inputs.plugins.get(f"objective.{key}") for key in ("advantage", "loss"))
        self._estimator = advantage or built_in("advantage", objective)
        self.trainer = make_trainer(worker.policy, worker.ranks, inputs.settings)
        self._loss = RLLoss(self.trainer, loss)
        self.loss_fn = self._loss.loss_fn
        self._reference = Reference(self.trainer) if objective.uses_reference else None
        self._critic = Critic(self.trainer) if objective.advantage == "ppo" else None
        self.trainers = [self.trainer, *([self._critic.trainer] if self._critic else [])]
        frozen = [self._reference.copy] if self._reference and self._reference.copy else []
        worker.use_weights_of(self.trainer, [*self.trainers[1:], *frozen])
        # Otherwise an episode without an advantage has no gradient, and needs no pass.
        self._needs_all_episodes = bool(
            self._reference or objective.entropy_coef or objective.importance_normalize or self._critic or loss
        )

    def collect(self, data: DataSampler, step: int) -> RolloutBatch:
        """Return the groups to train on, and then those that refills replaced."""
        settings, worker, rollouts = self._settings, self._worker, RolloutBatch()
        wanted, samples = settings.train.prompts_per_step, settings.rollout.samples
        episodes = wanted * (samples + settings.objective.samples_greedily) * (1 + settings.train.refill_rounds)
        on_reward = stop_early(settings.reward.max_error_rate, episodes)
        sample = partial(
            worker.sample,
            params=worker.params,
            samples=samples,
            key=step,
            on_reward=on_reward,
            greedy=settings.objective.samples_greedily,
        )
        filtered = partial(is_filtered, settings=settings.train)
        for _ in range(1 + settings.train.refill_rounds):
            missing = wanted - sum(not filtered(group) for group in rollouts.groups)
            rollouts = draw_usable(rollouts, data, worker.ranks, missing, sample, settings.data)
        rewards = [(group.question, episode.reward) for group in rollouts.groups for episode in group.episodes]
        check_error_rate(rewards, settings.reward.max_error_rate)
        baselines = [(group.question, group.greedy.reward) for group in rollouts.groups if group.greedy]
        check_error_rate(baselines, settings.reward.max_error_rate)
        if len(rollouts.groups) > wanted:
            rollouts = replace(rollouts, groups=tuple(sorted(rollouts.groups, key=filtered)))
        if step < settings.train.steps:
            worker.rollouts.prefetch(worker.ranks.run_on_each(partial(data.peek, wanted)), worker.params, samples)
        return rollouts

    def prepare(self, groups: Sequence[Group], step: int) -> TrainingBatch:
        """Compute advantages, pack the mini-batches, and add the old and reference log-probs.

        With KL in the reward, the log-probs have to come before the advantages. Under PPO the advantages come from the
        critic, which also takes its own optimizer steps here.
        """
        train, objective = self._settings.train, self._settings.objective
        groups = groups[: train.prompts_per_step]
        penalties: dict[EpisodeIndex, TokenValues] = {}
        if objective.kl_reward_coef:
            mini_batches, metrics = self._pack(groups, dict.fromkeys(scored_episodes(groups), 0.0))
            mini_batches = self._add_logprobs(mini_batches, step)
            penalties, kl_metrics = kl_penalties(mini_batches, self.trainer)
            metrics |= kl_metrics
            advantages = self._advantages(groups, penalties)
            examples = {example.index: example for own in self._examples(groups, advantages.values) for example in own}
            blocked = self.trainer.policy.tree_options().blocked_ids
            mini_batches = [with_advantages(mini_batch, examples, blocked) for mini_batch in mini_batches]
        else:
            advantages = self._advantages(groups, penalties)
            mini_batches, metrics = self._pack(groups, advantages.values)
        means, metrics = advantages.means, metrics | advantages.metrics
        if self._critic:
            mini_batches, means, critic_metrics = self._critic.update(mini_batches, groups, step, penalties)
            metrics |= critic_metrics
            if metrics["critic/warming_up"]:
                if objective.kl_reward_coef:  # the policy's passes have begun a step, whose counts must not carry over
                    self.trainer.hooks.end_step()
                return TrainingBatch([], 0, 0.0, means, metrics)
        if not objective.kl_reward_coef:
            mini_batches = self._add_logprobs(mini_batches, step)
        loss_for = self._loss.normalized(mini_batches) if objective.importance_normalize else None
        return TrainingBatch(mini_batches, train.epochs_per_step, learning_rate(train, step), means, metrics, loss_for)

    def _advantages(self, groups: Sequence[Group], penalties: Mapping[EpisodeIndex, TokenValues]) -> StepAdvantages:
        """Compute the advantages on one rank, so that all have the same, whatever the user's function does."""
        compute = partial(compute_advantages, groups, self._estimator, self._settings.objective.whitens, penalties)
        advantages = self._worker.ranks.run_on_rank0(compute)
        if self._settings.compress.anchor.enabled and any(map(np.ndim, advantages.values.values())):
            raise InputError(
                f"{self._estimator.setting} gives each token an advantage, and the anchor replays one for each "
                "episode; return one number for each episode, or turn the anchor off"
            )
        return advantages

    def _examples(self, groups: Sequence[Group], advantages: Mapping[EpisodeIndex, Advantage]) -> list[list[Example]]:
        """Return the examples of each mini-batch, on all ranks."""
        size, rollout = self._settings.train.mini_batch, self._settings.rollout
        aggregation, max_length = self._settings.objective.aggregation, rollout.max_new_tokens * rollout.max_turns
        parts = [
            {index: value for index, value in advantages.items() if start <= index[0] < start + size}
            for start in range(0, len(groups), size)
        ]
        return [build_examples(groups, part, aggregation, max_length, not self._needs_all_episodes) for part in parts]

    def _pack(
        self, groups: Sequence[Group], advantages: Mapping[EpisodeIndex, Advantage]
    ) -> tuple[list[MiniBatch], Metrics]:
        """Return this rank's part of each mini-batch, and the number of groups that are in none."""
        settings, worker = self._settings, self._worker
        options = LogprobOptions(settings.rollout.temperature, with_entropy=settings.objective.entropy_coef > 0)
        mini_batches, trained_groups = [], set()
        for examples in self._examples(groups, advantages):
            trained_groups |= {example.index[0] for example in examples}
            local = local_examples(examples, groups, worker.encoder, worker.ranks, self.trainer.policy.shared_prefix)
            mini_batches.append(self.trainer.pack(local, options))
        return mini_batches, {"groups/skipped": len(groups) - len(trained_groups)}

    def _add_logprobs(self, mini_batches: list[MiniBatch], step: int) -> list[MiniBatch]:
        """Begin the step's passes, and add the old and reference log-probs.

        The first mini-batch gets its old ones from its own first pass, unless they are needed before that.
        """
        trainer, hooks, objective = self.trainer, self.trainer.hooks, self._settings.objective
        hooks.begin_step(step, mini_batches, self._settings.train.epochs_per_step)
        if not objective.bypass_mode:
            are_needed_first = objective.kl_reward_coef or objective.importance_normalize
            on_policy = 1 if hooks.scores_like_training and not are_needed_first else 0
            with hooks.scoring(trainer.policy):
                old = trainer.compute_logprobs(flatten(mini_batches[on_policy:]))
            mini_batches = mini_batches[:on_policy] + with_values(mini_batches[on_policy:], old_logprobs=old)
        if not self._reference:
            return mini_batches
        with self._reference.active() as reference, hooks.scoring(reference.policy):
            return with_values(mini_batches, ref_logprobs=reference.compute_logprobs(flatten(mini_batches)))

    def summarize(self, groups: Sequence[Group], batch: TrainingBatch, step: int) -> StepRecord:
        metrics, train = rollout_metrics(groups), self._settings.train
        if train.filters_groups:
            metrics["groups/filtered"] = sum(is_filtered(group, train) for group in groups)
        if batch.mini_batches:
            metrics |= {"lr": batch.lr, "clip_fraction": 0.0} | (
                {"kl": 0.0} if self._settings.objective.kl_coef else {}
            )
            metrics |= with_sample_size(self.trainer.end_step(step))
        else:
            metrics |= _NO_UPDATE
        metrics |= batch.metrics | self._worker.engine_metrics(self._logprob_gaps(groups, batch))
        metrics |= ToolCounts().add(episode for group in groups for episode in group.episodes).metrics(self._settings)
        lines = []
        for number, group in enumerate(groups):
            advantages = [batch.advantages.get((number, sample), 0.0) for sample in range(len(group.episodes))]
            greedy = {"greedy": {"text": each.text, "reward": asdict(each.reward)}} if (each := group.greedy) else {}
            lines.append(trajectory(group, advantages, trained=number < train.prompts_per_step, **greedy))
        return StepRecord(metrics, lines)

    def _logprob_gaps(self, groups: Sequence[Group], batch: TrainingBatch) -> list[tuple[str, float]]:
        """Return each episode's modality, and the largest gap between a log-prob as sampled and as trained on."""
        # In bypass mode only the first mini-batch is ever run under the weights that sampled.
        batches = flatten(batch.mini_batches[: 1 if self._settings.objective.bypass_mode else None])
        gaps = [(each.old_logprobs - each.rollout_logprobs).abs() for each in batches if each.old_logprobs is not None]
        local = [
            (str(groups[example.index[0]].question.modality), float(own.max()))
            for example, own in split_by_example(batches, gaps)
            if len(own)
        ]
        return [gap for own in self._worker.ranks.world.all_gather_object(local) for gap in own]

    def validate(self, show: ShowProgress) -> StepRecord:
        return self._worker.validate(show)

    def describe(self, metrics: Metrics) -> tuple[str, float]:
        replies = self._settings.rollout.samples * metrics["response_length"]
        errors = f", {metrics['reward/errors']} reward errors" if metrics["reward/errors"] else ""
        text = f"reward {number_text(metrics['reward/mean'])}{errors}, entropy {metrics['entropy']:.2f}"
        if "critic/loss" in metrics:
            text += f", value loss {metrics['critic/loss']:.3g}"
            text += " (only the critic learns)" * metrics["critic/warming_up"]
        if "tools/calls" in metrics:
            kind = "actions" if self._settings.env.url else "tool calls"
            text += f", {metrics['tools/calls']} {kind} ({metrics['tools/errors']} failed)"
        if tied := metrics["groups/zero_variance"]:
            text += f", {tied} of {metrics['groups/sampled']} groups tied"
        return text, metrics["groups/sampled"] * (metrics["prompt_length"] + replies)
