"""Loss functions. Each maps log-probs [L] to a loss for each of the L sampled tokens in a micro-batch.

The trainer multiplies those losses by weights from `token_weights` and sums them, so the gradient does not depend on
how a mini-batch is split into micro-batches or over ranks. Importing this module does not import torch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import PositiveFloat

from reelrl.config.schema import Aggregation

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """These are what a loss may use beside the log-probs. Each tensor is flat, [L], with no padding."""

    episode: "Tensor"  # which of the micro-batch's episodes the token belongs to, from 0; an episode is never split
    advantages: "Tensor"
    rollout_logprobs: "Tensor"  # as the engine gave them
    old_logprobs: "Tensor"  # as the trainer computes them under the weights that sampled; the engine's in bypass mode
    ref_logprobs: "Tensor | None" = None  # where a KL coefficient is set
    entropy: "Tensor | None" = None  # with gradients, where `objective.entropy_coef` is set
    old_values: "Tensor | None" = None  # from PPO's critic
    returns: "Tensor | None" = None
    kept: "Tensor | None" = None  # false for the tokens that `objective.rejection` rejects, where that is set
    # The settings of these names in `objective`.
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = 3.0

    def episode_sum(self, values: "Tensor") -> "Tensor":
        """Give each token the sum of `values` over its episode, without any rejected tokens."""
        values = values if self.kept is None else values * self.kept
        # This scan is elementwise, and so is its gradient. A deterministic `index_add` on a GPU would take an episode's
        # tokens one by one, and differences of a `cumsum` would carry one episode's rounding or overflow into the next.
        masks = {1 << power: self._has_earlier(1 << power) for power in range((len(values) - 1).bit_length())}
        for distance, has_earlier in masks.items():  # each token gets the sum up to itself
            values = values + values.roll(distance).where(has_earlier, 0)
        for distance, has_earlier in masks.items():  # and then that of its episode's last token
            values = values.roll(-distance).where(has_earlier.roll(-distance), values)
        return values

    def _has_earlier(self, distance: int) -> "Tensor":
        """Return whether the token that lies `distance` before each one is of the same episode."""
        same = self.episode.roll(distance) == self.episode
        same[:distance].zero_()
        return same

    def episode_mean(self, values: "Tensor") -> "Tensor":
        """Give each token the mean of `values` over its episode, without any rejected tokens."""
        return self.episode_sum(values) / self.episode_sum(values.new_ones(values.shape)).clamp(min=1)


# The loss of each token, and metrics of each token, whose means over the step are logged.
LossOutputs = tuple["Tensor", Mapping[str, "Tensor"]]
LossFn = Callable[["Tensor", LossInputs], LossOutputs]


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


def clipped(logprobs: "Tensor", inputs: LossInputs) -> LossOutputs:
    """Return PPO's -min(rA, clip(r)A), with a ratio r for each token (arXiv 1707.06347), and the dual clip."""
    return _surrogate(logprobs - inputs.old_logprobs, inputs, inputs.dual_clip)


def gspo(logprobs: "Tensor", inputs: LossInputs) -> LossOutputs:
    """Return the clipped loss with an episode's geometric-mean ratio, and each token's gradient (arXiv 2507.18071)."""
    return _surrogate(_episode_log_ratio(logprobs, inputs), inputs, None)


def gspo_token(logprobs: "Tensor", inputs: LossInputs) -> LossOutputs:
    """Return the `gspo` loss with the dual clip, which is EasyR1's loss of this name."""
    return _surrogate(_episode_log_ratio(logprobs, inputs), inputs, inputs.dual_clip)


def cispo(logprobs: "Tensor", inputs: LossInputs) -> LossOutputs:
    """Return -clip(r) A log π with no gradient through r, so that a clipped token still learns (arXiv 2506.13585)."""
    ratio = bounded_exp(logprobs.detach() - inputs.old_logprobs)
    weight = ratio.clamp(1 - inputs.clip_low, 1 + inputs.clip_high)
    return -weight * inputs.advantages * logprobs, {"clip_fraction": weight != ratio}


def sapo(
    logprobs: "Tensor", inputs: LossInputs, tau_pos: PositiveFloat = 1.0, tau_neg: PositiveFloat = 1.05
) -> LossOutputs:
    """Return -A (4 / τ) sigmoid(τ (r - 1)), with τ chosen by the sign of A, in place of a clip (arXiv 2511.20347)."""
    ratio = bounded_exp(logprobs - inputs.old_logprobs)
    tau = ratio.new_full(ratio.shape, tau_neg).masked_fill(inputs.advantages > 0, tau_pos)
    return -inputs.advantages * (4 / tau) * (tau * (ratio - 1)).sigmoid(), {}


def gmpo(logprobs: "Tensor", inputs: LossInputs) -> LossOutputs:
    """Return -A times the geometric mean of the episode's ratios (arXiv 2507.20673).

    Each token's log-ratio is first clipped, at `clip_high` where A is positive and at -`clip_low` elsewhere.
    """
    log_ratio, sign = logprobs - inputs.old_logprobs, inputs.advantages.sign()
    bounded = sign * (sign * log_ratio).minimum(sign * log_ratio.clamp(-inputs.clip_low, inputs.clip_high))
    losses = -inputs.episode_mean(inputs.advantages) * inputs.episode_mean(bounded).exp()
    return losses, {"clip_fraction": (bounded != log_ratio) & (sign != 0)}


def policy_gradient(logprobs: "Tensor", inputs: LossInputs) -> LossOutputs:
    """Return the plain policy gradient's loss, -A log π, with no ratio and no clipping."""
    return -inputs.advantages * logprobs, {}


gpg = policy_gradient  # verl's name for it, after arXiv 2504.02546


POLICY_LOSSES: dict[str, LossFn] = {
    "clipped": clipped,
    "gspo": gspo,
    "gspo_token": gspo_token,
    "cispo": cispo,
    "sapo": sapo,
    "gmpo": gmpo,
    "gpg": gpg,
}


def bounded_exp(log_ratio: "Tensor") -> "Tensor":
    """Return a probability ratio from its logarithm, which is clamped so that nothing overflows."""
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _episode_log_ratio(logprobs: "Tensor", inputs: LossInputs) -> "Tensor":
    log_ratio = logprobs - inputs.old_logprobs
    return log_ratio - log_ratio.detach() + inputs.episode_mean(log_ratio.detach())


def _surrogate(log_ratio: "Tensor", inputs: LossInputs, dual_clip: float | None) -> LossOutputs:
    ratio, advantages = bounded_exp(log_ratio), inputs.advantages
    unclipped = -advantages * ratio
    losses = unclipped.maximum(-advantages * ratio.clamp(1 - inputs.clip_low, 1 + inputs.clip_high))
    if dual_clip:  # arXiv 1912.09729
        losses = losses.minimum(-advantages * dual_clip).where(advantages < 0, losses)
    return losses, {"clip_fraction": losses != unclipped}


def cross_entropy(logprobs: "Tensor", inputs: LossInputs) -> LossOutputs:
    """Return the supervised loss, -log π."""
    return -logprobs, {}


def value_loss(values: "Tensor", inputs: LossInputs, clip: float) -> LossOutputs:
    """Return half the larger squared error of the value, and of the value held within `clip` of the old one."""
    old, returns = inputs.old_values, inputs.returns
    assert old is not None and returns is not None
    return (values - returns).square().maximum((values.clamp(old - clip, old + clip) - returns).square()) / 2, {}
