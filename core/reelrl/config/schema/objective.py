"""Define the `objective` and `critic` settings."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
)

from reelrl.config.schema.base import Fraction, Section, name_or_function

Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


class ObjectiveSettings(Section):
    """These settings choose the advantage estimator and the loss."""

    advantage: Annotated[str, name_or_function("grpo", "dr_grpo", "rloo", "ppo")] = "grpo"
    """Use `grpo`, `dr_grpo`, `rloo`, `ppo` (GAE), or [your own](objectives.md#your-own-advantage-or-loss)."""
    loss: Annotated[str, name_or_function("clipped", "gspo")] = "clipped"
    """The policy loss: `clipped` (PPO's), `gspo`, or [your own](objectives.md#your-own-advantage-or-loss)."""
    clip_low: Fraction = 0.2
    """The probability ratio is clipped below at 1 - clip_low (verl's `clip_ratio_low`)."""
    clip_high: NonNegativeFloat = 0.2
    """The probability ratio is clipped above at 1 + clip_high (verl's `clip_ratio_high`)."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """In the `clipped` loss, the cap on the ratio where the advantage is negative (verl's `clip_ratio_c`)."""
    aggregation: Aggregation = "token-mean"
    """How the tokens' losses are combined into one (verl's `loss_agg_mode`)."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the `low_var_kl` loss against the starting model. With 0, no reference model is loaded."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Turns on truncated importance sampling against the engine's log-probs, with this cap. 2 is usual in verl."""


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
