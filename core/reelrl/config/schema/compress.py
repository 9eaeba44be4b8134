"""Define the `compress` settings."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from reelrl.config.schema.base import Beta, Fraction, Section


def _is_power_of_two(number: int) -> int:
    if number.bit_count() != 1:
        raise ValueError("not a power of two; give one such as 32, 64 or 128")
    return number


class GradientSettings(Section):
    """These settings compress the gradients that replicas exchange."""

    method: Literal["none", "bf16", "powersgd"] = "none"
    """How gradients are compressed for the all-reduce between replicas. `none` sends them in float32."""
    rank: PositiveInt = 4
    """The rank of PowerSGD's approximation."""
    factor_dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype in which PowerSGD's factors are sent and summed, the anchor's too. `bfloat16` halves their bytes."""
    error_decay: Fraction = 1.0
    """The share of PowerSGD's unsent error that the next optimizer step gets. 1 is the paper's, and 0 keeps none."""


class ActivationSettings(Section):
    """These settings simulate compressed activations between pipeline stages."""

    method: Literal["none", "powersgd", "mask", "quantize"] = "none"
    """The [codec](compression.md#activations) between simulated pipeline stages. `powersgd` is a low-rank projector."""
    pp_size: Annotated[int, Field(ge=2)] = 8
    """The number of pipeline stages that the language model's blocks are split into."""
    tokens: Literal["all", "text", "visual"] = "all"
    """Which tokens go through the codec. The others cross the boundaries whole."""
    bits: Annotated[int, Field(ge=2, le=8)] = 4
    """The number of bits in which `quantize` sends each channel."""
    tile: Annotated[PositiveInt, AfterValidator(_is_power_of_two)] = 64
    """The number of channels that `quantize` rotates together, and that share a scale. It is a power of two."""
    rank: PositiveInt | None = None
    """The projector's rank. By default it is 5% of the hidden size."""
    drop: Beta = 0.95
    """The share of the channels that the mask drops."""
    rescale: bool = True
    """Divide the channels that the mask keeps by 1 - drop."""
    exact_k: bool = False
    """Make the mask keep exactly the same number of channels for each token."""
    mask_recompute: bool = True
    """Also apply the mask when old and reference log-probs are computed."""
    clean_cadence: NonNegativeInt = 0
    """Every this many steps, one step runs without the codec. With 0, none does."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of the mask."""


class AnchorSettings(Section):
    """These settings schedule the anchor's passes, which run without the activation codec."""

    enabled: bool = False
    """Turn on the [anchor](compression.md#the-anchor-and-the-merger), a moving average of codec-free gradients."""
    cadence: PositiveInt = 20
    """The number of optimizer steps between the anchor's passes."""
    delay: NonNegativeInt = 20
    """The age, in optimizer steps, of the mini-batch that the anchor replays."""
    beta: Beta = 0.5
    """The decay of the anchor's moving average. With 0, only the newest gradient counts."""
    rank: PositiveInt | None = None
    """If this is set, the anchor's gradient is summed between the replicas by PowerSGD of this rank, and not whole."""
    owns_q: bool = True
    """Refit the projector's basis Q on the anchor's passes, instead of on the training passes."""
    lookahead: Literal["none", "fixed_linear"] = "none"
    """Whether the anchor extrapolates its weights to the current step, from its two newest snapshots."""
    strength: NonNegativeFloat = 1.0
    """How far lookahead extrapolates. 1 is all the way to the current step."""


class MergerSettings(Section):
    """These settings say how the anchor's moving average corrects the gradient."""

    method: Literal["none", "signed_ema"] = "none"
    """How the anchor's moving average corrects the gradient."""
    alpha: Fraction = 0.25
    """The weight of the gradient's own sign. The anchor's sign gets 1 - alpha."""
    cadence: PositiveInt = 20
    """The number of optimizer steps between corrections."""


class CompressSettings(Section):
    """These settings turn on gradient and activation compression."""

    gradients: GradientSettings = GradientSettings()
    activations: ActivationSettings = ActivationSettings()
    anchor: AnchorSettings = AnchorSettings()
    merger: MergerSettings = MergerSettings()

    @model_validator(mode="after")
    def _has_its_anchor(self) -> Self:
        if not self.anchor.enabled and (self.merger.method != "none" or self.anchor.lookahead != "none"):
            raise ValueError("the merger and lookahead need the anchor; set compress.anchor.enabled=true")
        return self
