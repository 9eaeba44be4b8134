"""Advantage estimators. Each maps a group to an advantage for each of its episodes, as a user's own does.

The group holds only the episodes that have a reward. Importing this module does not import torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, stdev
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from reelrl.config.schema.base import Fraction, Names
from reelrl.errors import InputError
from reelrl.types import Episode, Group

TokenValues = NDArray[Any]  # one float for each token that an episode sampled, over all of its turns
Advantage = float | TokenValues
EPSILON = 1e-6
_Estimator = TypeVar("_Estimator", bound=Callable[..., Any])


@dataclass(frozen=True)
class Needs:
    """Needs decorates an estimator with the settings of `objective` that are part of its method."""

    whiten: bool = False
    greedy_baseline: bool = False

    def __call__(self, estimator: _Estimator) -> _Estimator:
        vars(estimator)["needs"] = self
        return estimator


def dr_grpo(group: Group) -> list[float]:
    """Return r - mean (arXiv 2503.20783)."""
    return _centred(reward_values(group))


def grpo(group: Group) -> list[float]:
    """Return (r - mean) / (std + 1e-6), with the sample standard deviation (arXiv 2402.03300)."""
    return _standardized(reward_values(group))


def rloo(group: Group) -> list[float]:
    """Return r minus the mean of the group's other rewards (arXiv 2402.14740)."""
    count = len(group.episodes)
    return [centred * (count / max(1, count - 1)) for centred in dr_grpo(group)]


def gpg(group: Group, groups: Sequence[Group]) -> list[float]:
    """Return (r - mean) N / M, where M of the step's N rewards are not 0 (arXiv 2504.02546, as verl counts M)."""
    rewards = [reward for each in groups for reward in reward_values(each)]
    scale = len(rewards) / max(1, len(rewards) - rewards.count(0))
    return [centred * scale for centred in dr_grpo(group)]


@Needs(whiten=True)
def gdpo(group: Group, parts: Names, weights: list[float] | None = None) -> list[float]:
    """Return the weighted sum of GRPO's advantage for each part of the reward (arXiv 2601.05242).

    An episode to which a part does not apply gets 0 for it. The method then whitens the sums over the step.
    """
    weights = weights or [1.0] * len(parts)
    if not parts or len(weights) != len(parts):
        raise InputError("gdpo needs one or more parts, and as many weights; correct objective.advantage_kwargs")
    advantages = np.zeros(len(group.episodes))
    for part, weight in zip(parts, weights, strict=True):
        if values := part_values(group, part):
            advantages[list(values)] += weight * np.array(_standardized(list(values.values())))
    return advantages.tolist()


@Needs(whiten=True)
def reinforce_plus_plus(
    group: Group, token_rewards: Sequence[TokenValues] = (), gamma: Fraction = 1.0
) -> list[TokenValues]:
    """Return each token's discounted return (arXiv 2501.03262). The method then whitens these over the step."""
    return [discounted_sums(rewards, gamma) for rewards in token_rewards or map(reward_on_last_token, group.episodes)]


@Needs(whiten=True)
def reinforce_plus_plus_baseline(group: Group) -> list[float]:
    """Return r - mean (arXiv 2501.03262). The method then whitens these over the step."""
    return dr_grpo(group)


@Needs(greedy_baseline=True)
def remax(group: Group, token_rewards: Sequence[TokenValues] = ()) -> list[TokenValues | None]:
    """Return each token's return minus the reward of the greedy episode (arXiv 2310.10505).

    If that reward failed, the group has no baseline, and carries no loss.
    """
    if not group.greedy:
        raise InputError("remax needs the group's greedy episode; set objective.greedy_baseline=true")
    baseline = group.greedy.reward.value
    return [None if baseline is None else returns - baseline for returns in reinforce_plus_plus(group, token_rewards)]


def placeholder(group: Group) -> list[float]:
    """Return zeros, for episodes that get their advantages only once they are packed, as under PPO."""
    return [0.0] * len(group.episodes)


ESTIMATORS: dict[str, Callable[..., Any]] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "gpg": gpg,
    "gdpo": gdpo,
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": reinforce_plus_plus_baseline,
    "remax": remax,
    "ppo": placeholder,
}


def reward_values(group: Group) -> list[float]:
    """Return the group's rewards that did not fail."""
    return [value for episode in group.episodes if (value := episode.reward.value) is not None]


def part_values(group: Group, part: str) -> dict[int, float]:
    """Return one part of each reward by the episode's number, except where it does not apply or the reward failed.

    A part goes by its name in `reward.parts`, or by its key in the dict that the reward function returned.
    """
    values = {}
    for number, episode in enumerate(group.episodes):
        if (reward := episode.reward).value is None:
            continue
        known = dict.fromkeys(reward.not_applicable) | reward.parts
        if name := next((name for name in (part, f"function/{part}") if name in known), None):
            value = known[name]
        elif part in ("acc", "accuracy"):
            value = reward.accuracy
        else:
            raise InputError(
                f"the reward for {group.question.origin} has no part {part!r}; "
                f"name one of {', '.join([*known, 'accuracy'])}"
            )
        if value is not None:
            values[number] = value
    return values


def reward_on_last_token(episode: Episode) -> TokenValues:
    """Return the reward of each sampled token: the episode's on the last one, and 0 on the others."""
    rewards = np.zeros(episode.response_length)
    rewards[-1:] = episode.reward.value
    return rewards


def discounted_sums(values: TokenValues, discount: float) -> TokenValues:
    """Return, for each token t, the sum over s ≥ t of discount^(s - t) values[s]."""
    if discount == 1:
        return np.cumsum(values[::-1])[::-1].copy()
    sums = list(accumulate(reversed(values.tolist()), lambda later, value: value + discount * later))
    return np.array(sums[::-1])


def _centred(values: list[float]) -> list[float]:
    """Subtract the mean. Equal values give exact zeros, whatever their mean rounds to."""
    mean = values[0] if len(set(values)) == 1 else fmean(values)
    return [value - mean for value in values]


def _standardized(values: list[float]) -> list[float]:
    scale = 1 if len(set(values)) == 1 else 1 / (stdev(values) + EPSILON)
    return [centred * scale for centred in _centred(values)]
