"""Correct the loss where the tokens were sampled from another distribution than the trainer's.

That is so when the engine rounds differently, or samples from older weights. Each function takes `log_ratio` [L], the
trainer's log-prob of each token minus the engine's, without a gradient. The rules are verl's `rollout_correction`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from reelrl.algo.losses import MAX_LOG_RATIO, LossInputs, bounded_exp
from reelrl.config.schema import ObjectiveSettings
from reelrl.config.schema.objective import RejectionRule

Bounds = float | tuple[float, float]
_SQUARES, _RATIO_SQUARES = "correction/weight_squared", "correction/ratio_squared"


def importance_weights(log_ratio: Tensor, inputs: LossInputs, settings: ObjectiveSettings) -> Tensor:
    """Return min(cap, r), where r is each token's ratio, or the product of its episode's ratios."""
    if settings.importance_level == "sequence":
        log_ratio = inputs.episode_sum(log_ratio)
    return bounded_exp(log_ratio).clamp(max=settings.importance_cap)


def weight_totals(log_ratio: Tensor, inputs: LossInputs, settings: ObjectiveSettings) -> Tensor:
    """Return the sum of the importance weights, and their count. An episode's weight counts once."""
    weights = importance_weights(log_ratio, inputs, settings).double()
    shares = torch.ones_like(weights)
    if settings.importance_level == "sequence":
        shares = 1 / inputs.episode_sum(shares)
    return torch.stack([(weights * shares).sum(), shares.sum()])


def kept_tokens(log_ratio: Tensor, inputs: LossInputs, rules: Mapping[RejectionRule, Bounds]) -> Tensor:
    """Return true for each token that no rule rejects.

    A rule such as `seq_mean_k3` names an estimate of KL(engine || trainer), and whether each token is judged by its
    own, or by the sum, mean or maximum over its episode. The bounds of a k1 rule are on exp(k1).
    """
    kept = torch.ones_like(log_ratio, dtype=torch.bool)
    for rule, bounds in rules.items():
        scope, _, estimator = rule.rpartition("_")
        values = _divergence(log_ratio, estimator)
        if scope == "seq_sum":
            values = inputs.episode_sum(values)
        elif scope == "seq_mean":
            values = inputs.episode_mean(values)
        low, high = bounds if isinstance(bounds, tuple) else (1 / bounds, bounds)
        within = (math.log(low) <= values) & (values <= math.log(high)) if estimator == "k1" else values <= high
        kept &= (inputs.episode_sum((~within).float()) == 0) if scope == "seq_max" else within
    return kept


def _divergence(log_ratio: Tensor, estimator: str) -> Tensor:
    bounded = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return -bounded if estimator == "k1" else bounded.square() / 2 if estimator == "k2" else bounded.expm1() - bounded


def correction_metrics(
    log_ratio: Tensor, weights: Tensor | None, kept: Tensor | None, cap: float | None
) -> dict[str, Tensor]:
    """Return the metrics of each token. `weights` are from before their normalisation."""
    ratio = bounded_exp(log_ratio).double()  # in float32, the squares would round a small spread away
    metrics = {"correction/kl": _divergence(log_ratio, "k3"), "correction/ratio": ratio, _RATIO_SQUARES: ratio.square()}
    if weights is not None and cap:
        metrics |= {"correction/weight": weights, _SQUARES: weights.square(), "correction/capped": weights.eq(cap)}
    return metrics | ({} if kept is None else {"correction/rejected": ~kept})


def with_sample_size(means: dict[str, float]) -> dict[str, float]:
    """Replace the step's mean squares by the ratio's standard deviation and the effective sample size, as a share."""
    metrics = dict(means)
    if squares := metrics.pop(_RATIO_SQUARES, None):
        metrics["correction/ratio_std"] = math.sqrt(max(0.0, squares - means["correction/ratio"] ** 2))
    if squares := metrics.pop(_SQUARES, None):
        metrics["correction/effective_share"] = means["correction/weight"] ** 2 / squares
    return metrics
