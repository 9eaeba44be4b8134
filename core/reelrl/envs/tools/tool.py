"""Define a tool, the context that it runs in, and the helpers that check its arguments."""

import json
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from reelrl.media.geometry import Size
from reelrl.types import MediaKind, Medium, Question

ToolOutput = list[str | Medium]


class ToolError(Exception):
    """A tool call failed. The model is shown this message in place of a result, and the episode goes on."""


class UnreadableMedia(ToolError):
    """A valid call could not read its file. The cause names the file, so it is recorded but not shown to the model."""


@dataclass
class ToolContext:
    """A ToolContext holds what one episode has been shown. Tools reach media only through it, never by a path."""

    question: Question
    prompt_images: Sequence[Medium]
    view_size: Callable[[Medium], Size]  # the size at which the model gets an image
    returned_images: list[Medium] = field(default_factory=list)
    returned_videos: list[Medium] = field(default_factory=list)
    state: bytes = pickle.dumps({})  # the `episode_state` of the user's tools, which only their workers unpickle

    @property
    def images(self) -> list[Medium]:
        """Return all images in the conversation, in the order in which the model saw them."""
        return [*self.prompt_images, *self.returned_images]

    def add_returned(self, media: Sequence[Medium]) -> None:
        """Let later calls use the images and videos that a tool has returned."""
        self.returned_images += [medium for medium in media if medium.kind == "image"]
        self.returned_videos += [medium for medium in media if medium.kind == "video"]


@dataclass(frozen=True)
class Tool:
    """A Tool is a function that the model may call, with the description that the model is given of it."""

    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    run: Callable[[ToolContext, dict[str, Any]], ToolOutput]
    required_media: MediaKind | None = None  # the tool is offered only to questions that have this kind
    aliases: tuple[str, ...] = ()  # other names under which a call is accepted

    @property
    def schema(self) -> dict[str, Any]:
        """Return the tool in OpenAI's function-calling format, which chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def quoted(value: Any) -> str:
    """Quote a value that the model wrote, shortened to fit an error message."""
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def finite_number(value: Any, name: str) -> float:
    """Return the argument called `name` as a float, or raise ToolError."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ToolError(f"{name} must be a finite number, and is {quoted(value)}")
    return number


def optional_index(arguments: dict[str, Any], name: str, count: int) -> int:
    """Return an argument that picks one of `count` items, or 0 if the model left it out."""
    number = finite_number(arguments.get(name) or 0, name)
    if number not in range(count):
        raise ToolError(f"{name} must be a whole number from 0 to {count - 1}")
    return int(number)
