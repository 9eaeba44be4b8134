"""RL samples and scores groups of episodes, and trains on their advantages."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from reelrl.algo.advantages import ESTIMATORS
from reelrl.algo.losses import POLICY_LOSSES, regularized
from reelrl.batching.examples import build_examples, compute_advantages
from reelrl.batching.micro_batch import LogprobOptions, MiniBatch, flatten, split_by_example, with_values
from reelrl.checks.inputs import Inputs
from reelrl.data.stream import DataSampler
from reelrl.jobs.algorithm import StepRecord, TrainingBatch, make_trainer
from reelrl.jobs.critic import Critic
from reelrl.jobs.incidents import check_error_rate, draw_usable, stop_early
from reelrl.jobs.metrics import ToolCounts, number_text, rollout_metrics
from reelrl.jobs.placement import local_examples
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
        self._advantage_fn = advantage.advantage if advantage else ESTIMATORS[objective.advantage]
        policy_loss = loss.loss if loss else partial(POLICY_LOSSES[objective.loss], settings=objective)
        self.loss_fn = regularized(policy_loss, objective)
        self.trainer = make_trainer(worker.policy, worker.ranks, inputs.settings)
        self._reference = Reference(self.trainer) if objective.kl_coef else None
        self._critic = Critic(self.trainer) if objective.advantage == "ppo" else None
        self.trainers = [self.trainer, *([self._critic.trainer] if self._critic else [])]
        frozen = [self._reference.copy] if self._reference and self._reference.copy else []
        worker.use_weights_of(self.trainer, [*self.trainers[1:], *frozen])
        # Otherwise an episode without an advantage has no gradient, and needs no pass.
        self._needs_all_episodes = bool(objective.kl_coef or objective.entropy_coef or self._critic or loss)

    def collect(self, data: DataSampler, step: int) -> RolloutBatch:
        """Return the groups to train on, then the zero-variance groups that refills replaced (arXiv 2503.14476)."""
        settings, worker, rollouts = self._settings, self._worker, RolloutBatch()
        wanted, samples = settings.train.prompts_per_step, settings.rollout.samples
        on_reward = stop_early(settings.reward.max_error_rate, wanted * samples * (1 + settings.train.refill_rounds))
        sample = partial(worker.sample, params=worker.params, samples=samples, key=step, on_reward=on_reward)
        for _ in range(1 + settings.train.refill_rounds):
            missing = wanted - sum(not group.has_zero_variance for group in rollouts.groups)
            rollouts = draw_usable(rollouts, data, worker.ranks, missing, sample, settings.data)
        rewards = [(group.question, episode.reward) for group in rollouts.groups for episode in group.episodes]
        check_error_rate(rewards, settings.reward.max_error_rate)
        if len(rollouts.groups) > wanted:
            rollouts = replace(rollouts, groups=tuple(sorted(rollouts.groups, key=lambda g: g.has_zero_variance)))
        if step < settings.train.steps:
            worker.rollouts.prefetch(worker.ranks.run_on_each(partial(data.peek, wanted)), worker.params, samples)
        return rollouts

    def prepare(self, groups: Sequence[Group], step: int) -> TrainingBatch:
        """Compute advantages, pack the mini-batches, and add the old and reference log-probs.

        Under PPO the advantages come from the critic, which also takes its own optimizer steps here.
        """
        train, rollout, objective = self._settings.train, self._settings.rollout, self._settings.objective
        groups, ranks = groups[: train.prompts_per_step], self._worker.ranks
        advantages = ranks.run_on_rank0(lambda: compute_advantages(groups, self._advantage_fn))
        options = LogprobOptions(rollout.temperature, with_entropy=objective.entropy_coef > 0)
        mini_batches, trained_groups = [], set()
        for start in range(0, len(groups), train.mini_batch):
            chosen = {index: value for index, value in advantages.items() if 0 <= index[0] - start < train.mini_batch}
            max_length = rollout.max_new_tokens * rollout.max_turns
            examples = build_examples(groups, chosen, objective.aggregation, max_length, not self._needs_all_episodes)
            trained_groups |= {example.index[0] for example in examples}
            local = local_examples(examples, groups, self._worker.encoder, ranks, self.trainer.policy.shared_prefix)
            mini_batches.append(self.trainer.pack(local, options))
        metrics: Metrics = {"groups/skipped": len(groups) - len(trained_groups)}
        if self._critic:
            mini_batches, advantages, critic_metrics = self._critic.update(mini_batches, groups, step)
            metrics |= critic_metrics
            if metrics["critic/warming_up"]:
                return TrainingBatch([], 0, 0.0, advantages, metrics)
        self.trainer.hooks.begin_step(step, mini_batches, train.epochs_per_step)
        mini_batches = self._add_logprobs(mini_batches)
        return TrainingBatch(mini_batches, train.epochs_per_step, learning_rate(train, step), advantages, metrics)

    def _add_logprobs(self, mini_batches: list[MiniBatch]) -> list[MiniBatch]:
        """Add old and reference log-probs. The first mini-batch gets its old ones from its own first pass."""
        trainer, hooks = self.trainer, self.trainer.hooks
        on_policy = 1 if hooks.scores_like_training else 0
        with hooks.scoring(trainer.policy):
            old = trainer.compute_logprobs(flatten(mini_batches[on_policy:]))
        mini_batches = mini_batches[:on_policy] + with_values(mini_batches[on_policy:], old_logprobs=old)
        if not self._reference:
            return mini_batches
        with self._reference.active() as reference, hooks.scoring(reference.policy):
            return with_values(mini_batches, ref_logprobs=reference.compute_logprobs(flatten(mini_batches)))

    def summarize(self, groups: Sequence[Group], batch: TrainingBatch, step: int) -> StepRecord:
        metrics = rollout_metrics(groups)
        if batch.mini_batches:
            metrics |= {"lr": batch.lr, "clip_fraction": 0.0} | ({"kl": 0.0} if self._reference else {})
            metrics |= self.trainer.end_step(step)
        else:
            metrics |= _NO_UPDATE
        metrics |= batch.metrics | self._worker.engine_metrics(self._logprob_gaps(groups, batch))
        metrics |= ToolCounts().add(episode for group in groups for episode in group.episodes).metrics(self._settings)
        lines = []
        for number, group in enumerate(groups):
            advantages = [batch.advantages.get((number, sample), 0.0) for sample in range(len(group.episodes))]
            lines.append(trajectory(group, advantages, trained=number < self._settings.train.prompts_per_step))
        return StepRecord(metrics, lines)

    def _logprob_gaps(self, groups: Sequence[Group], batch: TrainingBatch) -> list[tuple[str, float]]:
        """Return each episode's modality, and the largest gap between a log-prob as sampled and as trained on."""
        batches = flatten(batch.mini_batches)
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
