"""Advantage estimators. Each maps a group to one number for each of its episodes."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev

from reelrl.types import Group

# The group that an estimator gets holds only the episodes that have a reward.
AdvantageFn = Callable[[Group], Sequence[float | None]]
EPSILON = 1e-6


def dr_grpo(group: Group) -> list[float]:
    """Return r - mean (arXiv 2503.20783). Equal rewards give exact zeros, whatever their mean rounds to."""
    rewards = _rewards(group)
    mean = rewards[0] if group.has_zero_variance else fmean(rewards)
    return [reward - mean for reward in rewards]


def grpo(group: Group) -> list[float]:
    """Return (r - mean) / (std + 1e-6), with the sample standard deviation (arXiv 2402.03300)."""
    scale = 1 if group.has_zero_variance else 1 / (stdev(_rewards(group)) + EPSILON)
    return [centred * scale for centred in dr_grpo(group)]


def rloo(group: Group) -> list[float]:
    """Return r minus the mean of the group's other rewards (arXiv 2402.14740)."""
    count = len(group.episodes)
    return [centred * (count / max(1, count - 1)) for centred in dr_grpo(group)]


def left_to_critic(group: Group) -> list[float]:
    """Return zeros: under PPO, the critic later gives each token its own advantage."""
    return [0.0] * len(group.episodes)


def _rewards(group: Group) -> list[float]:
    return [reward for episode in group.episodes if (reward := episode.reward.value) is not None]


ESTIMATORS: dict[str, AdvantageFn] = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo, "ppo": left_to_critic}
