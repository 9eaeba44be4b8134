"""Define the `reward` settings."""

from typing import Annotated, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from reelrl.config.schema.base import OPERATIONAL, Fraction, Section

Route = Annotated[
    dict[str, float],
    BeforeValidator(lambda value: {value: 1.0} if isinstance(value, str) else value),
    Field(min_length=1),
]


class JudgeSettings(Section):
    """These settings name the server behind the `judge` reward."""

    url: Annotated[str | None, OPERATIONAL] = None
    """The base URL of an OpenAI-compatible server, such as `http://127.0.0.1:8000/v1`."""
    model: str | None = None
    """The name of the judge model on that server."""
    api_key_env: Annotated[str, OPERATIONAL] = "JUDGE_API_KEY"
    """The environment variable that holds the API key, if the server needs one."""


class RewardSettings(Section):
    """These settings say how replies are scored."""

    function: str | None = None
    """Your reward, as `module:name` or `file.py:name`. It is called as verl's `compute_score`, for unrouted sources."""
    routes: dict[str, Route] = {}
    """Maps a `data_source`, or a glob, to a reward or to several rewards with their weights."""
    clamp: tuple[float, float] | None = None
    """The total reward is clamped to this `[low, high]`."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 30
    """The time limit for one call of `math`, `judge` or your function."""
    workers: Annotated[PositiveInt, OPERATIONAL] = 4
    """The number of processes that make those calls."""
    max_error_rate: Annotated[Fraction, OPERATIONAL] = 0.5
    """The run stops if more than this share of the rewards in a step or a validation fail."""
    judge: JudgeSettings = JudgeSettings()

    @model_validator(mode="after")
    def _clamp_is_ordered(self) -> Self:
        if self.clamp and self.clamp[0] >= self.clamp[1]:
            raise ValueError("reward.clamp must be [low, high], with low below high")
        return self
