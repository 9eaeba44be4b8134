"""Summarise a step's groups, and a validation's scores, as metrics."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from reelrl.config import Settings
from reelrl.data.tasks import task_folder
from reelrl.runs.folder import Metrics
from reelrl.types import Episode, Group, Question, Reward, StopReason

GAP = "logprob_gap/"  # with a modality, the metric of how far the sampler and the trainer are apart


def _means(pairs: Iterable[tuple[str, float | None]]) -> Metrics:
    values = defaultdict(list)
    for key, value in pairs:
        if value is not None:
            values[key].append(value)
    return {key: fmean(values[key]) for key in sorted(values)}


def rollout_metrics(groups: Sequence[Group]) -> Metrics:
    """Summarise all that was sampled, since leaving out the groups that a refill replaced would hide progress."""
    episodes = [episode for group in groups for episode in group.episodes]
    tokens = sum(episode.response_length for episode in episodes)
    rewards: list[tuple[str, float | None]] = []
    for group in groups:
        for reward in (episode.reward for episode in group.episodes):
            rewards += [("reward/mean", reward.value), (f"reward/mean/{group.question.modality}", reward.value)]
            rewards += [(f"reward/mean/source/{group.question.source}", reward.value)]
            rewards += [("reward/accuracy", reward.accuracy)]
            if reward.answer or reward.no_answer:  # only the built-in rewards look for an answer
                rewards += [("reward/no_answer", float(not reward.answer))]
            rewards += [(f"reward/part/{name}", value) for name, value in reward.parts.items()]
    baselines = [group.greedy for group in groups if group.greedy]
    rewards += [("reward/greedy", episode.reward.value) for episode in baselines]
    values = [episode.reward.value for episode in episodes if episode.reward.value is not None]
    return {
        "reward/mean": None,
        **_means(rewards),
        **({"reward/std": pstdev(values)} if values else {}),
        "reward/errors": sum(episode.reward.error is not None for episode in episodes + baselines),
        "entropy": sum(episode.entropy * episode.response_length for episode in episodes) / max(1, tokens),
        "response_length": tokens / len(episodes),
        "response_cut": fmean(episode.stop_reason in (StopReason.LENGTH, StopReason.CONTEXT) for episode in episodes),
        "prompt_length": fmean(group.prompt.end for group in groups),
        "groups/sampled": len(groups),
        "groups/zero_variance": sum(group.has_zero_variance for group in groups),
    }


@dataclass
class ToolCounts:
    """ToolCounts adds up the turns and tool calls of episodes."""

    episodes: int = 0
    turns: int = 0
    calls: int = 0
    errors: int = 0
    out_of_turns: int = 0

    def add(self, episodes: Iterable[Episode]) -> "ToolCounts":
        for episode in episodes:
            self.episodes += 1
            self.turns += max(1, len(episode.completions))
            self.calls += len(episode.calls)
            self.errors += sum(call.error is not None for call in episode.calls)
            self.out_of_turns += episode.stop_reason is StopReason.TURNS
        return self

    def metrics(self, settings: Settings, prefix: str = "") -> Metrics:
        if (settings.rollout.max_turns == 1 and not settings.env.url) or not self.episodes:
            return {}
        counts = {"calls": self.calls, "errors": self.errors, "out_of_turns": self.out_of_turns}
        return {f"{prefix}tools/{name}": n for name, n in (counts | {"turns": self.turns / self.episodes}).items()}


def validation_metrics(scores: Sequence[tuple[Question, list[Reward]]]) -> Metrics:
    """Return mean@k: each question's mean over its k samples, and then the mean over the questions."""
    pairs: list[tuple[str, float | None]] = []
    for question, rewards in scores:
        accuracy = mean_accuracy(rewards)
        pairs += [
            (f"val/accuracy{part}", accuracy) for part in ("", f"/{question.modality}", f"/source/{question.source}")
        ]
        pairs += [("val/resolve_rate", accuracy)] if task_folder(question) else []
        pairs += _means(("val/reward", reward.value) for reward in rewards).items()
    errors = sum(reward.error is not None for _, rewards in scores for reward in rewards)
    unknown = dict.fromkeys(key for key, _ in pairs if key == "val/resolve_rate")  # if every trial failed
    return {"val/accuracy": None, **unknown, **_means(pairs), "val/questions": len(scores), "val/reward_errors": errors}


def number_text(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def mean_accuracy(rewards: Iterable[Reward]) -> float | None:
    return _means(("accuracy", reward.accuracy) for reward in rewards).get("accuracy")
