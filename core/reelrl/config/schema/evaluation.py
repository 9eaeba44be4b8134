"""Define the `eval` settings."""

from typing import Annotated, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from reelrl.config.schema.base import OPERATIONAL, Section


class EvalSettings(Section):
    """These settings say how validation and `reelrl eval` sample."""

    samples: PositiveInt = 1
    """The number of samples for each validation question: the k of mean@k."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature in validation. 0 is greedy decoding."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """This replaces `rollout.top_p` in validation."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in a validation reply. By default it is `rollout.max_new_tokens`."""
    max_turns: PositiveInt | None = None
    """The most replies in a validation episode. By default it is `rollout.max_turns`."""
    checkpoint: Annotated[str | None, OPERATIONAL] = None
    """What `reelrl eval` scores: a checkpoint folder, or `start` for the untrained model. By default, the newest."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("eval.samples above 1 would repeat one answer; set eval.temperature above 0")
        return self
