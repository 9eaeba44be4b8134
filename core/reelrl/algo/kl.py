"""Estimate KL(policy || reference) from the log-probs of the sampled tokens."""

from torch import Tensor

from reelrl.algo.losses import MAX_LOG_RATIO
from reelrl.config.schema.objective import KlEstimator

MAX_K3 = 10.0  # as in verl


def estimate_kl(logprobs: Tensor, ref_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """Return each token's estimate. k1, k2 and k3 are from John Schulman's "Approximating KL Divergence".

    With d = log π - log π_ref, k1 is d, abs is |d|, k2 is d² / 2, and k3 is exp(-d) + d - 1. The estimators with a +
    have the value of k1 or k3 and the gradient of k2, whose expectation is the gradient of the KL.
    """
    difference = logprobs - ref_logprobs
    match estimator:
        case "k1":
            return difference
        case "abs":
            return difference.abs()
        case "k2":
            return difference.square() / 2
        case "k3":
            bounded = (-difference).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
            return (bounded.expm1() - bounded).clamp(max=MAX_K3)
        case "k1+" | "k3+":
            value = estimate_kl(logprobs.detach(), ref_logprobs, "k1" if estimator == "k1+" else "k3")
            k2 = estimate_kl(logprobs, ref_logprobs, "k2")
            return value + (k2 - k2.detach())
