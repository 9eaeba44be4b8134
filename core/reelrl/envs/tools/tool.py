"""What a tool is, and what it works on."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from reelrl.media.geometry import Size
from reelrl.types import MediaKind, Medium, Question

Output = list[str | Medium]


class BadCall(Exception):
    """The model is shown this message in place of a result, and the episode goes on."""


class Unreadable(BadCall):
    """The call was good, and the file is not. Its cause, which names the file, is recorded and not shown."""


@dataclass
class ToolContext:
    """A ToolContext holds what one episode has been shown. Tools reach media only through it, never by a path."""

    question: Question
    own: Sequence[Medium]  # the question's images
    view_size: Callable[[Medium], Size]
    returned: list[Medium] = field(default_factory=list)  # the tools' images

    @property
    def images(self) -> list[Medium]:
        return [*self.own, *self.returned]

    def add_returned(self, media: Sequence[Medium]) -> None:
        """Let later calls use the images that a tool has returned."""
        self.returned += [medium for medium in media if medium.kind == "image"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    run: Callable[[ToolContext, dict[str, Any]], Output]
    needs: MediaKind | None = None  # it is offered only to questions that have one
    aliases: tuple[str, ...] = ()

    @property
    def schema(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def quoted(value: Any) -> str:
    """Something that the model wrote, short enough for a message."""
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def number(value: Any, name: str) -> float:
    try:
        found = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        found = math.nan
    if not math.isfinite(found):
        raise BadCall(f"{name} must be a finite number, and is {quoted(value)}")
    return found


def index(arguments: dict[str, Any], name: str, count: int) -> int:
    """An optional argument that picks one of `count` things."""
    found = number(arguments.get(name) or 0, name)
    if found not in range(count):
        raise BadCall(f"{name} must be a whole number from 0 to {count - 1}")
    return int(found)
