"""Loss functions. Each maps log-probs [L] to a loss for each of the L sampled tokens in a micro-batch.

The trainer multiplies those losses by weights from `token_weights` and sums them, so the gradient does not depend on
how a mini-batch is split into micro-batches or over ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from reelrl.config.schema import Aggregation, ObjectiveSettings

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """These are the tensors that a loss may use beside the log-probs. Each is flat, [L], with no padding or mask."""

    episode: Tensor  # which of the micro-batch's episodes the token belongs to, from 0
    advantages: Tensor
    rollout_logprobs: Tensor  # as the engine gave them
    old_logprobs: Tensor  # as the trainer computes them, under the weights that sampled
    ref_logprobs: Tensor | None = None  # where `objective.kl_coef` is set
    entropy: Tensor | None = None  # with gradients, where `objective.entropy_coef` is set
    old_values: Tensor | None = None  # from PPO's critic
    returns: Tensor | None = None

    def episode_mean(self, values: Tensor) -> Tensor:
        """Give each token the mean of `values` over its episode."""
        sums = torch.zeros_like(values).index_add(0, self.episode, values)
        counts = torch.zeros_like(values).index_add(0, self.episode, torch.ones_like(values))
        return sums[self.episode] / counts[self.episode]


# The loss of each token, and metrics of each token, whose means over the step are logged.
LossOutputs = tuple[Tensor, Mapping[str, Tensor]]
LossFn = Callable[[Tensor, LossInputs], LossOutputs]


def token_weights(lengths: Sequence[int], aggregation: Aggregation, max_length: int) -> list[float]:
    """Return the weight of a token in each episode. `lengths` covers the whole mini-batch, on all ranks."""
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


def clipped(logprobs: Tensor, inputs: LossInputs, settings: ObjectiveSettings) -> LossOutputs:
    """Return PPO's -min(rA, clip(r)A), with a ratio r for each token (arXiv 1707.06347)."""
    return _surrogate(logprobs - inputs.old_logprobs, inputs.advantages, settings, settings.dual_clip)


def gspo(logprobs: Tensor, inputs: LossInputs, settings: ObjectiveSettings) -> LossOutputs:
    """Return the clipped loss with an episode's geometric-mean ratio, and each token's gradient (arXiv 2507.18071)."""
    log_ratio = logprobs - inputs.old_logprobs
    log_ratio = log_ratio - log_ratio.detach() + inputs.episode_mean(log_ratio.detach())
    return _surrogate(log_ratio, inputs.advantages, settings, None)


POLICY_LOSSES = {"clipped": clipped, "gspo": gspo}


def _surrogate(log_ratio: Tensor, advantages: Tensor, settings: ObjectiveSettings, dual: float | None) -> LossOutputs:
    ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    unclipped = -advantages * ratio
    losses = torch.maximum(unclipped, -advantages * ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high))
    if dual:  # dual clip, arXiv 1912.09729
        losses = torch.where(advantages < 0, torch.minimum(losses, -advantages * dual), losses)
    return losses, {"clip_fraction": losses != unclipped}


def regularized(policy_loss: LossFn, settings: ObjectiveSettings) -> LossFn:
    """Wrap a policy loss with the truncated importance weights, KL term and entropy bonus that the settings ask for."""

    def loss(logprobs: Tensor, inputs: LossInputs) -> LossOutputs:
        losses, metrics = policy_loss(logprobs, inputs)
        if settings.importance_cap:
            losses = losses * (inputs.old_logprobs - inputs.rollout_logprobs).exp().clamp(max=settings.importance_cap)
        if inputs.ref_logprobs is not None:
            kl = low_var_kl(logprobs, inputs.ref_logprobs)
            losses, metrics = losses + settings.kl_coef * kl, {**metrics, "kl": kl}
        if inputs.entropy is not None:
            losses = losses - settings.entropy_coef * inputs.entropy
        return losses, metrics

    return loss


def low_var_kl(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Return the k3 estimate of KL(policy || ref): exp(d) - d - 1 with d = ref - logp, capped at 10 as in verl."""
    difference = (ref_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (difference.expm1() - difference).clamp(max=10)


def policy_gradient(logprobs: Tensor, inputs: LossInputs) -> LossOutputs:
    """Return -A log π, with no ratio and no clipping."""
    return -inputs.advantages * logprobs, {}


def cross_entropy(logprobs: Tensor, inputs: LossInputs) -> LossOutputs:
    """Return the supervised loss, -log π."""
    return -logprobs, {}


def value_loss(values: Tensor, inputs: LossInputs, clip: float) -> LossOutputs:
    """Return half the larger squared error of the value, and of the value held within `clip` of the old one."""
    old, returns = inputs.old_values, inputs.returns
    assert old is not None and returns is not None
    return torch.maximum((values - returns).square(), (values.clamp(old - clip, old + clip) - returns).square()) / 2, {}
