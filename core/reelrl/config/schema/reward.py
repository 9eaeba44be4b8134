"""Define the `reward` settings."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from reelrl.config.schema.base import OPERATIONAL, Fraction, Section, split_at_commas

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
    prompt: str | None = None
    """A Jinja template for [the judge's message](rewards.md#a-judge), as text or as a file's path."""
    media: bool = False
    """Show the judge the question's images, and its videos as frames."""
    temperature: NonNegativeFloat | None = 0.0
    """The judge's sampling temperature. `null` leaves it out of the request, for models that refuse it."""


class GroundingSettings(Section):
    """These settings say how the [grounding rewards](rewards.md#grounding) read coordinates."""

    reply_unit: Literal["auto", "pixels", "view_pixels", "thousandths", "percent", "fraction"] = "auto"
    """The unit of a reply's coordinates. `auto` is the model family's own."""
    truth_unit: Literal["pixels", "stored_pixels", "thousandths", "percent", "fraction"] = "pixels"
    """The unit of the ground truth's coordinates, unless a row has its own `truth_unit`."""
    truth_format: Literal["xyxy", "xywh"] = "xyxy"
    """Whether a true box ends in its right and bottom or, as in COCO, its width and height. A row may have its own."""
    iou_threshold: Fraction | None = None
    """A box or a time span then scores 1 if its IoU reaches this, and otherwise 0."""
    point_radius: PositiveFloat = 0.05
    """How near a point has to be to a true point, as a share of the image's diagonal."""


class OverlongBufferSettings(Section):
    """These settings add DAPO's soft length penalty to the reward, as verl's `overlong_buffer` does."""

    len: NonNegativeInt = 0
    """The penalty grows over this many tokens before `max_tokens`. 0 turns it off."""
    penalty_factor: NonNegativeFloat = 1.0
    """What an episode of `max_tokens` loses."""
    max_tokens: PositiveInt | None = None
    """The length that gets the whole penalty. By default it is `rollout.max_new_tokens` × `rollout.max_turns`."""


class WeightedFunction(Section):
    """A WeightedFunction is one entry of `reward.functions`."""

    function: str
    weight: float = 1.0
    kwargs: dict[str, JsonValue] = {}


FunctionEntry = Annotated[
    WeightedFunction, BeforeValidator(lambda value: {"function": value} if isinstance(value, str) else value)
]


class RewardSettings(Section):
    """These settings say how replies are scored."""

    function: str | None = None
    """[Your reward](rewards.md#your-own-function), as `module:name` or `file.py:name`. It scores unrouted sources."""
    kwargs: dict[str, JsonValue] = {}
    """Keyword arguments for `reward.function`."""
    functions: Annotated[list[FunctionEntry], BeforeValidator(split_at_commas)] = []
    """Several functions to sum, in place of `reward.function`. Each is a name, or `{function, weight, kwargs}`."""
    special_tokens: bool | None = None
    """Whether your function's text keeps the special tokens. By default it does only in DeepEyes' convention."""
    routes: dict[str, Route] = {}
    """Maps a `data_source`, or a glob, to a reward or to several rewards with their weights."""
    clamp: tuple[float, float] | None = None
    """The total reward is clamped to this `[low, high]`."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 30
    """The time limit for one call of `math`, `judge` or your function. A batch has this much for each reply."""
    workers: Annotated[PositiveInt, OPERATIONAL] = 4
    """The number of processes that make those calls."""
    max_error_rate: Annotated[Fraction, OPERATIONAL] = 0.5
    """The run stops if more than this share of the rewards in a step or a validation fail."""
    judge: JudgeSettings = JudgeSettings()
    grounding: GroundingSettings = GroundingSettings()
    overlong_buffer: OverlongBufferSettings = OverlongBufferSettings()

    @property
    def all_functions(self) -> list[WeightedFunction]:
        """Return the user's functions, whether `function` or `functions` names them."""
        return [WeightedFunction(function=self.function, kwargs=self.kwargs)] if self.function else self.functions

    @model_validator(mode="after")
    def _functions_are_named_once(self) -> Self:
        if self.function and self.functions:
            raise ValueError("reward.function and reward.functions are both set; unset one of them")
        if self.kwargs and not self.function:
            raise ValueError("reward.kwargs are for reward.function; set it, or give them in reward.functions' entries")
        return self

    @model_validator(mode="after")
    def _clamp_is_ordered(self) -> Self:
        if self.clamp and self.clamp[0] >= self.clamp[1]:
            raise ValueError("reward.clamp must be [low, high], with low below high")
        return self
