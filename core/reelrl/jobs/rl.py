"""RL samples and scores groups of episodes, and trains on their advantages."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from reelrl.algo.corrections import with_sample_size
from reelrl.algo.filtering import is_filtered
from reelrl.algo.plugins import built_in
from reelrl.batching.micro_batch import flatten, split_by_example
from reelrl.checks.inputs import Inputs
from reelrl.data.stream import DataSampler
from reelrl.distributed.ranks import Ranks
from reelrl.jobs.agreement import LogprobGap, gap_metrics
from reelrl.jobs.algorithm import StepRecord, TrainingBatch, make_trainer
from reelrl.jobs.incidents import check_error_rate, draw_usable, stop_early
from reelrl.jobs.metrics import ToolCounts, number_text, rollout_metrics
from reelrl.jobs.rl_batch import BatchBuilder
from reelrl.jobs.rl_loss import RLLoss
from reelrl.jobs.rollout_worker import RolloutWorker
from reelrl.runs.folder import Metrics
from reelrl.runs.trajectories import trajectory
from reelrl.types import Group, Question, RolloutBatch, ShowProgress

_NO_UPDATE: Metrics = {"loss": 0.0, "grad_norm": 0.0, "lr": 0.0, "comm/bytes_sent": 0, "comm/bytes_dense": 0}


class RLAlgorithm:
    """RLAlgorithm is the Algorithm of `reelrl train`: GRPO and its relatives, or PPO with a critic."""

    def __init__(self, inputs: Inputs, worker: RolloutWorker) -> None:
        self.worker, self._settings, objective = worker, inputs.settings, inputs.settings.objective
        estimator = inputs.plugins.get("objective.advantage") or built_in("advantage", objective)
        loss = inputs.plugins.get("objective.loss") or built_in("loss", objective)
        self._samples_greedily = objective.greedy_baseline or estimator.needs.greedy_baseline
        self._runs_trials = inputs.data.harbor is not None
        self.trainer = make_trainer(worker.policy, worker.ranks, inputs.settings)
        self._loss = RLLoss(self.trainer, loss)
        self.loss_fn = self._loss.loss_fn
        self._batches = BatchBuilder(self.trainer, worker.encoder, estimator, loss)
        critic, reference = self._batches.critic, self._batches.reference
        self.trainers = [self.trainer, *([critic.trainer] if critic else [])]
        frozen = [reference.copy] if reference and reference.copy else []
        worker.use_weights_of(self.trainer, [*self.trainers[1:], *frozen])

    def collect(self, data: DataSampler, step: int, background: Ranks | None = None) -> RolloutBatch:
        """Return the groups to train on, and then those that refills replaced.

        With `background`, the ranks of a thread that runs beside the update, the engine keeps the weights that it has.
        """
        train, worker, ranks = self._settings.train, self.worker, background or self.worker.ranks
        wanted, filtered = train.prompts_per_step, partial(is_filtered, settings=train)
        rollouts = self._sample_more(RolloutBatch(), data, wanted, step, background)
        for _ in range(train.refill_rounds):
            if not (missing := wanted - sum(not filtered(group) for group in rollouts.groups)):
                break
            rollouts = self._sample_more(rollouts, data, missing, step, background)
        if len(rollouts.groups) > wanted:
            rollouts = replace(rollouts, groups=tuple(sorted(rollouts.groups, key=filtered)))
        if step < train.steps:
            upcoming = ranks.run_on_each(partial(data.peek, wanted))
            worker.rollouts.prefetch(upcoming, worker.params, self._settings.rollout.samples)
        return replace(rollouts, metrics=worker.engine_metrics(ranks))

    def _sample_more(
        self, rollouts: RolloutBatch, data: DataSampler, count: int, step: int, background: Ranks | None
    ) -> RolloutBatch:
        """Add `count` groups, and stop the run if too many of the step's rewards so far have failed."""
        settings, worker, greedy = self._settings, self.worker, self._samples_greedily
        samples, limit = settings.rollout.samples, settings.reward.max_error_rate
        on_reward = stop_early(limit, (len(rollouts.groups) + count) * (samples + greedy))

        def sample(questions: list[Question]) -> RolloutBatch:
            return worker.sample(questions, worker.params, samples, step, on_reward, greedy, background)

        rollouts = draw_usable(rollouts, data, background or worker.ranks, count, sample, settings.data)
        check_error_rate([(group.question, each.reward) for group in rollouts.groups for each in group.episodes], limit)
        check_error_rate([(group.question, group.greedy.reward) for group in rollouts.groups if group.greedy], limit)
        return rollouts

    def prepare(self, groups: Sequence[Group], step: int) -> TrainingBatch:
        """Compute advantages, pack the mini-batches, and add their log-probs. PPO's critic also trains here."""
        batch = self._batches.build(groups[: self._settings.train.prompts_per_step], step)
        if self._settings.objective.importance_normalize and batch.mini_batches:
            return replace(batch, loss_for=self._loss.normalized(batch.mini_batches))
        return batch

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
        metrics |= batch.metrics | gap_metrics(self.worker.take_gaps(self._logprob_gaps(groups, batch)))
        metrics |= ToolCounts().add(episode for group in groups for episode in group.episodes).metrics(self._settings)
        lines = []
        for number, group in enumerate(groups):
            advantages = [batch.advantages.get((number, sample), 0.0) for sample in range(len(group.episodes))]
            greedy = {"greedy": {"text": each.text, "reward": asdict(each.reward)}} if (each := group.greedy) else {}
            lines.append(trajectory(group, advantages, trained=number < train.prompts_per_step, **greedy))
        return StepRecord(metrics, lines)

    def _logprob_gaps(self, groups: Sequence[Group], batch: TrainingBatch) -> list[LogprobGap]:
        """Compare each episode's log-probs as they were sampled and as they were trained on, over all ranks."""
        # In bypass mode only the first mini-batch is ever run under the weights that sampled.
        batches = flatten(batch.mini_batches[: 1 if self._settings.objective.bypass_mode else None])
        ratios = [each.old_logprobs - each.rollout_logprobs for each in batches if each.old_logprobs is not None]
        local = [
            LogprobGap.of(groups[example.index[0]].question.modality, own)
            for example, own in split_by_example(batches, ratios)
            if len(own)
        ]
        return [gap for own in self.worker.ranks.world.all_gather_object(local) for gap in own]

    def validate(self, show: ShowProgress) -> StepRecord:
        return self.worker.validate(show)

    def describe(self, metrics: Metrics) -> tuple[str, float]:
        replies = self._settings.rollout.samples * metrics["response_length"]
        errors = f", {metrics['reward/errors']} reward errors" if metrics["reward/errors"] else ""
        text = f"reward {number_text(metrics['reward/mean'])}{errors}, entropy {metrics['entropy']:.2f}"
        if "critic/loss" in metrics:
            text += f", value loss {metrics['critic/loss']:.3g}"
            text += " (only the critic learns)" * metrics["critic/warming_up"]
        if self._runs_trials and "tools/turns" in metrics:  # an agent runs its own tools
            text += f", {metrics['tools/turns']:.1f} turns"
        elif "tools/calls" in metrics:
            kind = "actions" if self._settings.env.url else "tool calls"
            text += f", {metrics['tools/calls']} {kind} ({metrics['tools/errors']} failed)"
        if tied := metrics["groups/zero_variance"]:
            text += f", {tied} of {metrics['groups/sampled']} groups tied"
        return text, metrics["groups/sampled"] * (metrics["prompt_length"] + replies)
