"""Compute 95% confidence intervals for the difference between two models, over questions and over seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

RESAMPLES, Z, Z_POWER = 2000, 1.96, 0.84  # normal quantiles for 95% confidence and for 80% power
# Student's t for 2, 3, ... seeds
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)


@dataclass(frozen=True)
class Interval:
    """An Interval is a mean difference with its 95% confidence bounds."""

    mean: float
    low: float
    high: float
    questions: int
    paired: bool = True
    limited_by_seeds: bool = False

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    def questions_to_resolve(self, distance: float) -> int:
        """Estimate how many questions would detect an effect of size `distance`, with 80% power."""
        # The last factor allows for a spread that few questions often underestimate.
        needed = (
            self.questions * (self.half_width / distance * (Z + Z_POWER) / Z) ** 2 * (1 + 4 / math.sqrt(self.questions))
        )
        digits = max(0, int(math.log10(max(needed, 1))) - 1)
        return max(self.questions + 1, math.ceil(needed / 10**digits) * 10**digits)

    def __str__(self) -> str:
        return f"{self.mean:+.3f} [{self.low:+.3f}, {self.high:+.3f}]"


def paired(differences: Sequence[Mapping[str, float]], extreme: float = 1.0) -> Interval:
    """Bootstrap the mean of paired differences, given for each seed as a mapping from question to difference.

    Seeds that share a question are resampled with it together. Two pseudo-observations, +`extreme` and -`extreme`, join
    the resampling; otherwise ten questions on which two models happen to agree would prove them equal.
    """
    questions = sorted({question for own in differences for question in own})
    table = np.array(
        [[own.get(q, np.inf) for own in differences] for q in questions]
        + [[extreme] * len(differences), [-extreme] * len(differences)]
    )
    kinds, counts = np.unique(table, axis=0, return_counts=True)
    present, random = np.isfinite(kinds), np.random.default_rng(0)
    values, means = np.where(present, kinds, 0), []
    for _ in range(10):  # in chunks, to bound the memory
        weights = random.multinomial(len(table), counts / len(table), RESAMPLES // 10)
        by_seed = (weights @ values) / np.maximum(weights @ present, 1)
        means.append(by_seed.mean(axis=1))
    low, high = map(float, np.quantile(np.concatenate(means), [0.025, 0.975]))
    mean = fmean(seeds := [fmean(own.values()) for own in differences])
    # A bootstrap over a few seeds is far too narrow, so the interval also covers Student's t interval.
    half_width = _T[min(len(seeds) - 2, len(_T) - 1)] * stdev(seeds) / math.sqrt(len(seeds)) if len(seeds) > 1 else 0
    return Interval(
        mean,
        min(low, mean - half_width),
        max(high, mean + half_width),
        len(questions),
        True,
        2 * half_width > high - low,
    )


def unpaired(first: float, second: float, questions: int) -> Interval:
    """Return the interval of `first - second` from the two accuracies alone (Agresti and Caffo, 2000)."""
    proportions = [(min(1, max(0, value)) * questions + 1) / (questions + 2) for value in (first, second)]
    half_width = Z * math.sqrt(sum(p * (1 - p) for p in proportions) / (questions + 2))
    return Interval(first - second, first - second - half_width, first - second + half_width, questions, paired=False)
