"""An RL step: sample and score groups, then update on their advantages."""

from reelrl.data.stream import Stream
from reelrl.evidence import Metrics
from reelrl.evidence.trajectories import trajectory
from reelrl.policy.reference import Reference
from reelrl.rollout.collector import check_error_rate
from reelrl.train.actor import Actor
from reelrl.train.checks import Inputs
from reelrl.train.metrics import ToolCounts, number_text, rollout_metrics
from reelrl.train.optimizer import Optimizer
from reelrl.train.update import Updater
from reelrl.types import Group, ShowProgress


class Reinforcement:
    def __init__(self, inputs: Inputs, actor: Actor, optimizer: Optimizer) -> None:
        self._actor, self._settings = actor, inputs.settings
        reference = (
            Reference(actor.policy, inputs.model, inputs.settings) if inputs.settings.objective.kl_coef else None
        )
        self._updater = Updater(actor.policy, actor.prompter, reference, optimizer, inputs.settings)

    def collect(self, stream: Stream, step: int) -> list[Group]:
        """The groups to train on, then those with equal rewards that refills replaced (DAPO, arXiv 2503.14476)."""
        settings, wanted = self._settings, self._settings.train.prompts_per_step
        groups: list[Group] = []
        for _ in range(1 + settings.train.refill_rounds):
            if missing := wanted - sum(not group.flat for group in groups):
                questions = stream.take(missing)
                groups += self._actor.collector.collect(questions, self._actor.sampling, settings.rollout.samples, step)
        rewards = [(group.question, episode.reward) for group in groups for episode in group.episodes]
        check_error_rate(rewards, settings.reward.max_error_rate)
        return sorted(groups, key=lambda group: group.flat) if len(groups) > wanted else groups

    def update(self, groups: list[Group], step: int) -> tuple[Metrics, list[str]]:
        wanted = self._settings.train.prompts_per_step
        metrics = rollout_metrics(groups) | self._updater.update(groups[:wanted], step)
        metrics |= ToolCounts().add(episode for group in groups for episode in group.episodes).metrics(self._settings)
        return metrics, [trajectory(group, trained=i < wanted) for i, group in enumerate(groups)]

    def validate(self, show: ShowProgress) -> tuple[Metrics, list[str]]:
        return self._actor.validate(show)

    def describe(self, metrics: Metrics) -> tuple[str, float]:
        replies = self._settings.rollout.samples * metrics["response_length"]
        errors = f", {metrics['reward/errors']} reward errors" if metrics["reward/errors"] else ""
        text = f"reward {number_text(metrics['reward/mean'])}{errors}, entropy {metrics['entropy']:.2f}"
        if "tools/calls" in metrics:
            text += f", {metrics['tools/calls']} tool calls ({metrics['tools/errors']} failed)"
        if skipped := metrics["groups/skipped"]:
            text += f", {skipped} of {self._settings.train.prompts_per_step} groups tied"
        return text, metrics["groups/sampled"] * (metrics["prompt_length"] + replies)
