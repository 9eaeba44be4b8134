"""What PPO needs beside the policy's loss: advantages from a critic's values, and the critic's own loss."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

Moments = tuple[int, float, float]  # a count, a sum, and a sum of squares


def gae(values: Tensor, mask: Tensor, reward: float, gamma: float, lam: float) -> Tensor:
    """Generalised advantages [T] of one episode, whose last token earns the reward (arXiv 1506.02438).

    Observations take no time: the next value is that of the policy's next token. They get 0.
    """
    own = values[mask].double()
    errors = torch.cat([gamma * own[1:], own.new_tensor([reward])]) - own
    sums = list(accumulate(reversed(errors.tolist()), lambda later, error: error + gamma * lam * later))
    return torch.zeros_like(values).masked_scatter(mask, values.new_tensor(sums[::-1]))


def moments(tensors: Iterable[Tensor]) -> Moments:
    joined = torch.cat([torch.zeros(0, dtype=torch.float64), *(tensor.cpu().double() for tensor in tensors)])
    return len(joined), float(joined.sum()), float(joined.square().sum())


def mean_and_deviation(parts: Sequence[Moments]) -> tuple[float, float]:
    """For whitening: the sample deviation, with 1e-8 added to the variance."""
    count, total, squares = (sum(column) for column in zip(*parts, strict=True))
    mean = total / max(1, count)
    return mean, math.sqrt(max(0, squares - count * mean**2) / max(1, count - 1) + 1e-8)


def value_loss(values: Tensor, old: Tensor, returns: Tensor, mask: Tensor, weights: Tensor, clip: float) -> Tensor:
    """Half the larger squared error of the value, and of the value held within `clip` of the old one. All [B, T]."""
    errors = torch.maximum((values - returns).square(), (values.clamp(old - clip, old + clip) - returns).square())
    return (torch.where(mask, errors / 2, 0).sum(-1) * weights).sum()
