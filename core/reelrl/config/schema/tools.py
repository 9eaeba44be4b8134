"""Define the `tools` settings."""

from typing import Annotated, Literal, Self

from pydantic import (
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from reelrl.config.schema.base import OPERATIONAL, Paths, Section


class ToolSettings(Section):
    """These settings apply when `rollout.max_turns` is above 1."""

    use: Paths = ["zoom", "clip"]
    """The tools on offer: `zoom`, `clip`, `python`, and your own as `module:name` or `file.py:name`."""
    format: Literal["auto", "hermes", "xml", "grounding"] = "auto"
    """The format of tool calls. `auto` is `xml` for Qwen3.5's chat template, and otherwise `hermes`."""
    unit: Literal["fraction", "thousandths", "pixels", "view_pixels"] | None = None
    """A zoom box's unit. Required unless reelrl describes the tool: then `thousandths` (`fraction` for `grounding`)."""
    describe: bool = True
    """Add a description of the tools to each prompt that has none of its own."""
    observation: str | None = None
    """A template around a tool's `{result}`. `{turn}` counts from 0, and `{number}` counts returned images from 1."""
    min_pixels: PositiveInt | None = None
    """For Qwen models, a smaller crop is enlarged to this many pixels. By default it is `data.image.min_pixels`."""
    clip_frames: PositiveInt = 8
    """The number of frames that the `clip` tool returns."""
    python_memory_mb: Annotated[PositiveInt, OPERATIONAL] = 2048
    """The memory that one call of the `python` tool may use."""
    python_output_chars: PositiveInt = 4000
    """The most characters of a `python` call's output that the model reads. The middle of a longer one is cut."""
    max_calls: PositiveInt = 4
    """The most tool calls that are run after one turn."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 30
    """The time limit for one call of `python` or of your own tool."""
    workers: Annotated[PositiveInt, OPERATIONAL] = 4
    """The number of such calls that run at once, each in its own process."""

    @model_validator(mode="after")
    def _can_be_used(self) -> Self:
        if self.observation is not None and self.observation.count("{result}") != 1:
            raise ValueError("tools.observation must hold {result} once; add it where the tool's result goes")
        if self.format == "grounding" and ("zoom" not in self.use or set(self.use) - {"zoom", "clip"}):
            raise ValueError("tools.format=grounding can call only zoom; set tools.use=zoom, or another format")
        return self
