"""How much better each sample was than the rest of its group."""

from collections.abc import Sequence
from statistics import fmean, stdev

from reelrl.config.schema import Estimator

EPSILON = 1e-6


def group_advantages(rewards: Sequence[float], estimator: Estimator) -> list[float]:
    """Equal rewards give exact zeros, whatever their mean rounds to.

    grpo:     (r - mean) / (std + 1e-6), with the sample std    arXiv 2402.03300
    dr_grpo:  r - mean                                          arXiv 2503.20783
    rloo:     r - mean of the others                            arXiv 2402.14740
    ppo:      0, until the critic gives each token its own
    """
    if len(set(rewards)) <= 1 or estimator == "ppo":
        return [0.0] * len(rewards)
    mean, count = fmean(rewards), len(rewards)
    scale = {"grpo": 1 / (stdev(rewards) + EPSILON), "dr_grpo": 1.0, "rloo": count / (count - 1)}[estimator]
    return [(reward - mean) * scale for reward in rewards]
