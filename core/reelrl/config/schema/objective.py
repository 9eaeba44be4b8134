"""Define the `objective` and `critic` settings."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from reelrl.config.schema.base import Fraction, Section, name_or_function

Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
KlEstimator = Literal["k1", "abs", "k2", "k3", "k1+", "k3+"]
RejectionRule = Literal[
    "token_k1", "token_k2", "token_k3",
    "seq_sum_k1", "seq_sum_k2", "seq_sum_k3",
    "seq_mean_k1", "seq_mean_k2", "seq_mean_k3",
    "seq_max_k2", "seq_max_k3",
]  # fmt: skip

# These advantages compare the samples of a group, so they are 0 in a group of one.
GROUP_RELATIVE = ("grpo", "dr_grpo", "rloo", "gpg", "gdpo", "reinforce_plus_plus_baseline")
PER_TOKEN = ("reinforce_plus_plus", "remax", "ppo")
_CLIPPED_LOSSES = ("clipped", "gspo", "gspo_token")
_RATIO_LOSSES = (*_CLIPPED_LOSSES, "cispo", "sapo", "gmpo")


class ObjectiveSettings(Section):
    """These settings choose the advantage estimator and the loss."""

    advantage: Annotated[str, name_or_function(*GROUP_RELATIVE, *PER_TOKEN)] = "grpo"
    """A [built-in advantage](methods.md#advantages), or [your own](methods.md#your-own-advantage-or-loss)."""
    advantage_kwargs: dict[str, JsonValue] = {}
    """Keyword arguments for the advantage, such as `gamma` for `reinforce_plus_plus`, or `parts` for `gdpo`."""
    whiten: bool = False
    """Whiten the advantages over all of the step's tokens. REINFORCE++, GDPO and PPO always do."""
    greedy_baseline: bool = False
    """Also decode each prompt greedily, and give the advantage that episode as `group.greedy`. ReMax always does."""
    loss: Annotated[str, name_or_function(*_RATIO_LOSSES, "gpg")] = "clipped"
    """A [built-in policy loss](methods.md#losses), or [your own](methods.md#your-own-advantage-or-loss)."""
    loss_kwargs: dict[str, JsonValue] = {}
    """Keyword arguments for the loss, such as `tau_pos` and `tau_neg` for `sapo`."""
    clip_low: NonNegativeFloat = 0.2
    """The probability ratio is clipped below at 1 - clip_low (verl's `clip_ratio_low`)."""
    clip_high: NonNegativeFloat = 0.2
    """The probability ratio is clipped above at 1 + clip_high (verl's `clip_ratio_high`)."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """In `clipped` and `gspo_token`, the cap on the ratio where the advantage is negative (verl's `clip_ratio_c`)."""
    aggregation: Aggregation = "token-mean"
    """How the tokens' losses are combined into one (verl's `loss_agg_mode`)."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL loss against the starting model (verl's `kl_loss_coef`)."""
    kl_estimator: KlEstimator = "k3"
    """The [estimator](methods.md#kl-to-the-starting-model) of the KL loss. `k3` is verl's `low_var_kl`."""
    kl_reward_coef: NonNegativeFloat = 0.0
    """The weight of a KL penalty on each token's reward (verl's `use_kl_in_reward` with `kl_ctrl.kl_coef`)."""
    kl_reward_estimator: KlEstimator = "k1"
    """The estimator of that penalty (verl's `kl_penalty`)."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Turns on truncated importance sampling against the engine's log-probs, with this cap. 2 is usual in verl."""
    importance_level: Literal["token", "sequence"] = "token"
    """Whether each token has its own importance weight, or the product over its episode (verl's `rollout_is`)."""
    importance_normalize: bool = False
    """Divide the importance weights by their mean (verl's `rollout_is_batch_normalize`)."""
    rejection: dict[RejectionRule, PositiveFloat | tuple[PositiveFloat, PositiveFloat]] = {}
    """[Rules](methods.md#correcting-for-the-sampler) that reject tokens, with their bounds (verl's `rollout_rs`)."""
    bypass_mode: bool = False
    """Take the engine's log-probs as the old log-probs, which saves the pass that computes those."""

    @property
    def uses_reference(self) -> bool:
        """Return whether the run needs the starting model's log-probs."""
        return bool(self.kl_coef or self.kl_reward_coef)

    @property
    def sampler_correction(self) -> str | None:
        """Return the name of a setting under which the loss depends on the engine's log-probs, if any is set."""
        keys = ("importance_cap", "rejection", "bypass_mode")
        return next((f"objective.{key}" for key in keys if getattr(self, key)), None)

    @model_validator(mode="after")
    def _parts_go_together(self) -> Self:
        if self.clip_low > 1 and self.loss in _CLIPPED_LOSSES:
            raise ValueError("objective.clip_low is over 1, but a ratio is never below 0; set it to 1 or less")
        if self.kl_reward_coef and self.advantage == "gdpo":
            raise ValueError("gdpo reads only the reward's parts, so it can't use kl_reward_coef; set kl_coef instead")
        if not self.importance_cap and (self.importance_level != "token" or self.importance_normalize):
            raise ValueError("importance_level and importance_normalize need weights; set objective.importance_cap")
        if self.bypass_mode and self.importance_cap and self.loss in _RATIO_LOSSES:
            raise ValueError(
                f"in bypass mode the ratio in the {self.loss} loss already is the importance weight; "
                "unset objective.importance_cap, or set objective.loss=gpg"
            )
        return self

    @model_validator(mode="after")
    def _rejection_has_bounds(self) -> Self:
        for rule, bounds in self.rejection.items():
            if rule.endswith("k1") and not (bounds[0] <= bounds[1] if isinstance(bounds, tuple) else bounds >= 1):
                raise ValueError(f"objective.rejection.{rule} would reject all; give [low, high], such as [0.5, 2]")
            if not rule.endswith("k1") and isinstance(bounds, tuple):
                raise ValueError(f"objective.rejection.{rule} has only an upper bound; give one number")
        return self


class CriticSettings(Section):
    """These settings apply to the critic of `objective.advantage=ppo`."""

    lr: NonNegativeFloat = 1e-5
    """The critic's learning rate, which is constant."""
    weight_decay: NonNegativeFloat = 0.01
    """The critic's AdamW weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The critic's gradient is clipped to this norm."""
    warmup_steps: NonNegativeInt = 0
    """The number of first steps in which only the critic trains (verl's `critic_warmup`)."""
    clip: PositiveFloat = 0.5
    """The value loss clips a value to within this distance of its old value (verl's `cliprange_value`)."""
    gamma: Fraction = 1.0
    """GAE's discount for each token."""
    lam: Fraction = 1.0
    """GAE's λ. At 1 a token's return is the discounted reward, and at 0 it is the next token's value."""
