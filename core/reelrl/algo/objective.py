"""Put the whole loss together: the policy loss, the corrections for the sampler, the KL term and the entropy bonus."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from reelrl.algo.corrections import correction_metrics, importance_weights, kept_tokens
from reelrl.algo.kl import estimate_kl
from reelrl.algo.losses import LossFn, LossInputs, LossOutputs
from reelrl.config.schema import ObjectiveSettings


def whole_loss(policy_loss: LossFn, settings: ObjectiveSettings, mean_weight: float = 1.0) -> LossFn:
    """Wrap a policy loss with all that the settings ask for. Importance weights are divided by `mean_weight`."""

    def loss(logprobs: Tensor, inputs: LossInputs) -> LossOutputs:
        inputs = replace(inputs, clip_low=settings.clip_low, clip_high=settings.clip_high, dual_clip=settings.dual_clip)
        if settings.sampler_correction:
            losses, metrics, mask = _corrected(policy_loss, logprobs, inputs, settings, mean_weight)
        else:
            (losses, metrics), mask = policy_loss(logprobs, inputs), None

        def masked(term: Tensor) -> Tensor:
            """Leave out the rejected tokens, unless this is bypass mode, where verl keeps them in these terms."""
            return term if mask is None or settings.bypass_mode else term * mask

        if settings.kl_coef and inputs.ref_logprobs is not None:
            kl = estimate_kl(logprobs, inputs.ref_logprobs, settings.kl_estimator)
            losses, metrics = losses + settings.kl_coef * masked(kl), {**metrics, "kl": kl}
        if inputs.entropy is not None:
            losses = losses - settings.entropy_coef * masked(inputs.entropy)
        return losses, metrics

    return loss


def _corrected(
    policy_loss: LossFn, logprobs: Tensor, inputs: LossInputs, settings: ObjectiveSettings, mean_weight: float
) -> tuple[Tensor, Mapping[str, Tensor], Tensor | None]:
    """Return the policy loss after its importance weights and rejection, its metrics, and the rejection's mask."""
    log_ratio = (logprobs.detach() if settings.bypass_mode else inputs.old_logprobs) - inputs.rollout_logprobs
    weights = importance_weights(log_ratio, inputs, settings) if settings.importance_cap else None
    kept = kept_tokens(log_ratio, inputs, settings.rejection) if settings.rejection else None
    old_logprobs = inputs.rollout_logprobs if settings.bypass_mode else inputs.old_logprobs
    corrected = replace(inputs, old_logprobs=old_logprobs, kept=kept)
    losses, metrics = policy_loss(logprobs, corrected)
    metrics = {**metrics, **correction_metrics(log_ratio, weights, kept, settings.importance_cap)}
    if weights is not None:
        if settings.loss == "gmpo":  # its loss is a geometric mean, and so is its weight
            weights = corrected.episode_mean(weights.log()).exp()
        losses = losses * (weights / mean_weight)
    if kept is None:
        return losses, metrics, None
    mask = kept.to(losses.dtype)
    if settings.aggregation == "seq-mean-token-mean":  # the mean is over the tokens that are left
        mask = mask / inputs.episode_mean(mask).where(kept, 1)
    return losses * mask, metrics, mask
