"""The policy loss, written as a weighted sum over sequences, so that it adds up over any split into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from reelrl.config.schema import Aggregation, ObjectiveSettings

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    logprobs: Tensor  # [B, T], with gradients
    old_logprobs: Tensor  # [B, T], under the weights that sampled
    advantages: Tensor  # [B], or from a critic [B, T]
    mask: Tensor  # [B, T], true where a token carries loss
    weights: Tensor  # [B], from `sequence_weights`
    reference_logprobs: Tensor | None = None  # [B, T]
    entropy: Tensor | None = None  # [B, T], with gradients
    sampled_logprobs: Tensor | None = None  # [B, T], as the engine gave them


@dataclass(frozen=True)
class LossOutputs:
    loss: Tensor
    clipped_tokens: int
    kl_sum: float


def sequence_weights(lengths: Sequence[int], aggregation: Aggregation, max_length: int) -> list[float]:
    """The weight of each token of each sequence. `lengths` covers the whole mini-batch, skipped groups included."""
    count, tokens = len(lengths), max(1, sum(lengths))
    match aggregation:
        case "token-mean":
            return [1 / tokens for _ in lengths]
        case "seq-mean-token-mean":
            return [1 / (count * max(1, length)) for length in lengths]
        case "seq-mean-token-sum":
            return [1 / count for _ in lengths]
        case "seq-mean-token-sum-norm":  # Dr. GRPO: a constant in place of the length
            return [1 / (count * max_length) for _ in lengths]


def policy_loss(inputs: LossInputs, settings: ObjectiveSettings) -> LossOutputs:
    """-min(rA, clip(r)A) + kl_coef * KL - entropy_coef * H, for each token (arXiv 1707.06347)."""
    advantages = inputs.advantages.view(len(inputs.mask), -1)
    ratio = _ratio(inputs, per_sequence=settings.loss == "gspo")
    unclipped = -advantages * ratio
    losses = torch.maximum(unclipped, -advantages * ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high))
    if settings.dual_clip and settings.loss == "clipped":  # arXiv 1912.09729
        losses = torch.where(advantages < 0, torch.minimum(losses, -advantages * settings.dual_clip), losses)
    clipped = int(((losses != unclipped) & inputs.mask).sum())
    if settings.importance_cap and inputs.sampled_logprobs is not None:  # truncated importance weights
        losses = losses * (inputs.old_logprobs - inputs.sampled_logprobs).exp().clamp(max=settings.importance_cap)
    kl_sum = 0.0
    if inputs.reference_logprobs is not None:
        kl = low_var_kl(inputs.logprobs, inputs.reference_logprobs)
        losses = losses + settings.kl_coef * kl
        kl_sum = float(kl.detach()[inputs.mask].sum())
    if inputs.entropy is not None:
        losses = losses - settings.entropy_coef * inputs.entropy
    loss = (torch.where(inputs.mask, losses, 0).sum(-1) * inputs.weights).sum()
    return LossOutputs(loss, clipped, kl_sum)


def _ratio(inputs: LossInputs, per_sequence: bool) -> Tensor:
    log_ratio = torch.where(inputs.mask, inputs.logprobs - inputs.old_logprobs, 0)
    if per_sequence:
        # GSPO (arXiv 2507.18071): each token has the sequence's geometric-mean ratio, and its own gradient.
        mean = log_ratio.sum(-1, keepdim=True) / inputs.mask.sum(-1, keepdim=True).clamp(min=1)
        log_ratio = log_ratio - log_ratio.detach() + mean.detach()
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def low_var_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of KL(policy || reference): exp(d) - d - 1 with d = ref - logp, capped at 10 as in verl."""
    difference = (reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (difference.expm1() - difference).clamp(max=10)
