"""Give each of a step's episodes its advantage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np
import torch

from reelrl.algo.advantages import Advantage, TokenValues, reward_on_last_token
from reelrl.algo.gae import mean_and_deviation, moments
from reelrl.algo.plugins import Plugin
from reelrl.batching.examples import EpisodeIndex
from reelrl.types import Episode, Group


@dataclass(frozen=True)
class StepAdvantages:
    """StepAdvantages has a value for each episode that carries a loss, and the estimator's metrics."""

    values: dict[EpisodeIndex, Advantage]
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def means(self) -> dict[EpisodeIndex, float]:
        """Return each episode's advantage, averaged over its tokens."""
        return {index: float(np.mean(value)) for index, value in self.values.items()}

    def compact(self) -> "StepAdvantages":
        """Shrink the values for sending: to one number where an episode's are equal, and else to the loss's float32."""
        return replace(self, values={index: _compact(value) for index, value in self.values.items()})


def _compact(value: Advantage) -> Advantage:
    if not isinstance(value, np.ndarray):
        return value
    return value.astype(np.float32) if (value != value[:1]).any() else float(value[:1].sum())


def scored_episodes(groups: Sequence[Group]) -> dict[EpisodeIndex, Episode]:
    """Return the episodes whose reward did not fail."""
    return {
        (number, sample): episode
        for number, group in enumerate(groups)
        for sample, episode in enumerate(group.episodes)
        if episode.reward.value is not None
    }


def compute_advantages(
    groups: Sequence[Group],
    estimator: Plugin,
    whiten: bool = False,
    penalties: Mapping[EpisodeIndex, TokenValues] | None = None,
) -> StepAdvantages:
    """Call the estimator on each group. An episode whose reward failed, or that gets None, is left out.

    `penalties` are taken from each token's reward, and their sum from the episode's. The values are whitened if
    `whiten` is set, or if the estimator needs that.
    """
    episodes, penalties = scored_episodes(groups), penalties or {}
    by_group: dict[int, list[EpisodeIndex]] = {}
    for index in episodes:
        by_group.setdefault(index[0], []).append(index)
    scored = [
        replace(groups[number], episodes=tuple(_penalized(episodes[index], penalties.get(index)) for index in indices))
        for number, indices in by_group.items()
    ]
    values: dict[EpisodeIndex, Advantage] = {}
    logged: dict[str, list[float]] = {}
    for group, indices in zip(scored, by_group.values(), strict=True):
        token_rewards = []
        if "token_rewards" in estimator.requests:
            token_rewards = [reward_on_last_token(episodes[index]) - penalties.get(index, 0.0) for index in indices]
        own, metrics = estimator.advantage(group, scored, token_rewards)
        values |= {index: value for index, value in zip(indices, own, strict=True) if value is not None}
        for name, number in metrics.items():
            logged.setdefault(name, []).append(number)
    metrics = {name: fmean(numbers) for name, numbers in logged.items()}
    if estimator.is_users or len(values) < len(episodes):  # of the built-in estimators, only ReMax ever masks
        metrics["episodes/masked"] = len(episodes) - len(values)
    return StepAdvantages(_whitened(values, episodes) if whiten or estimator.needs.whiten else values, metrics)


def _penalized(episode: Episode, penalties: TokenValues | None) -> Episode:
    if penalties is None or (value := episode.reward.value) is None:
        return episode
    return replace(episode, reward=replace(episode.reward, value=value - float(penalties.sum())))


def _whitened(
    values: dict[EpisodeIndex, Advantage], episodes: Mapping[EpisodeIndex, Episode]
) -> dict[EpisodeIndex, Advantage]:
    """Shift and scale the advantages, so that over all of their tokens the mean is 0 and the variance is 1."""
    by_token = (torch.as_tensor(v, dtype=torch.float64).expand(episodes[i].response_length) for i, v in values.items())
    mean, deviation = mean_and_deviation([moments([]), *(moments([own]) for own in by_token)])
    return {index: (value - mean) / deviation for index, value in values.items()}
