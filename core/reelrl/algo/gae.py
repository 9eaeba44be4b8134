"""Turn a critic's values into advantages for each token, and whiten them over all ranks."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from reelrl.algo.advantages import discounted_sums

Moments = tuple[int, float, float]  # a count, a sum, and a sum of squares


def gae(values: Tensor, reward: float, gamma: float, lam: float, penalties: Tensor | float = 0.0) -> Tensor:
    """Return the generalised advantages of one episode, whose last token earns the reward (arXiv 1506.02438).

    `values` covers only the tokens that the policy sampled, so observation tokens are not discounted.
    `penalties` are taken from each token's reward.
    """
    exact = values.double()
    errors = torch.cat([gamma * exact[1:], exact.new_tensor([reward])]) - exact - penalties
    return values.new_tensor(discounted_sums(errors.numpy(), gamma * lam))


def moments(tensors: Iterable[Tensor]) -> Moments:
    """Return one rank's share of what `mean_and_deviation` needs."""
    joined = torch.cat([torch.zeros(0, dtype=torch.float64), *(tensor.double() for tensor in tensors)])
    return len(joined), float(joined.sum()), float(joined.square().sum())


def mean_and_deviation(parts: Sequence[Moments]) -> tuple[float, float]:
    """Return the mean and the sample standard deviation, with 1e-8 added to the variance."""
    count, total, squares = (sum(column) for column in zip(*parts, strict=True))
    mean = total / max(1, count)
    return mean, math.sqrt(max(0, squares - count * mean**2) / max(1, count - 1) + 1e-8)
