"""An RL step: sample and score groups, then update on their advantages."""

from functools import partial

from reelrl.checks.inputs import Inputs
from reelrl.data.stream import Order
from reelrl.jobs.actor import Actor
from reelrl.jobs.critic import Critic
from reelrl.jobs.metrics import ToolCounts, number_text, rollout_metrics
from reelrl.jobs.optimizer import Optimizer
from reelrl.jobs.skips import draw
from reelrl.jobs.update import Updater
from reelrl.models.reference import Reference
from reelrl.rollout.collector import check_error_rate
from reelrl.runs.folder import Metrics
from reelrl.runs.trajectories import trajectory
from reelrl.types import Batch, Group, ShowProgress


class Reinforcement:
    def __init__(self, inputs: Inputs, actor: Actor, optimizer: Optimizer) -> None:
        self._actor, self._settings = actor, inputs.settings
        reference = (
            Reference(actor.policy, inputs.model, inputs.settings) if inputs.settings.objective.kl_coef else None
        )
        critic = Critic(inputs, actor.ranks) if inputs.settings.objective.advantage == "ppo" else None
        # Sharded blocks are not those that sampling ran.
        differs = optimizer.backend.lockstep or optimizer.compression.changes_passes
        self._reuse_bytes = 0 if differs else inputs.settings.train.reuse_mb * 10**6
        self.optimizers = [optimizer, *([critic.optimizer] if critic else [])]
        self._updater = Updater(actor.policy, actor.prompter, reference, optimizer, inputs.settings, critic)

    def collect(self, stream: Order, step: int) -> Batch:
        """The groups to train on, then those with equal rewards that refills replaced (DAPO, arXiv 2503.14476)."""
        settings, wanted, batch = self._settings, self._settings.train.prompts_per_step, Batch()
        make = partial(
            self._actor.collector.collect, sampling=self._actor.sampling, samples=settings.rollout.samples, step=step
        )
        self._actor.policy.kept.clear()
        with self._actor.policy.kept.keeping(self._reuse_bytes):
            for _ in range(1 + settings.train.refill_rounds):
                draw(batch, stream, wanted - sum(not group.flat for group in batch.groups), make, settings.data)
        rewards = [(group.question, episode.reward) for group in batch.groups for episode in group.episodes]
        check_error_rate(rewards, settings.reward.max_error_rate)
        if len(batch.groups) > wanted:
            batch.groups.sort(key=lambda group: group.flat)
        if step < settings.train.steps:
            self._actor.collector.expect(stream.peek(wanted), self._actor.sampling, settings.rollout.samples)
        return batch

    def update(self, groups: list[Group], step: int) -> tuple[Metrics, list[str]]:
        wanted = self._settings.train.prompts_per_step
        metrics = rollout_metrics(groups) | self._updater.update(groups[:wanted], step)
        metrics = self._actor.engine.report(metrics)
        metrics |= ToolCounts().add(episode for group in groups for episode in group.episodes).metrics(self._settings)
        return metrics, [trajectory(group, trained=i < wanted) for i, group in enumerate(groups)]

    def validate(self, show: ShowProgress) -> tuple[Metrics, list[str]]:
        return self._actor.validate(show)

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
        if skipped := metrics["groups/skipped"]:
            text += f", {skipped} of {self._settings.train.prompts_per_step} groups tied"
        return text, metrics["groups/sampled"] * (metrics["prompt_length"] + replies)
