"""What answers the model between its turns: the tools, or an environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from reelrl.types import Call, Medium, Message, Note, StopReason


@dataclass(frozen=True)
class Turn:
    number: int  # from 0
    written: str  # with its special tokens
    text: str
    is_cut: bool
    is_last: bool


@dataclass
class Result:
    """The answer to one turn."""

    calls: list[Call] = field(default_factory=list)
    parts: list[str | Medium] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    goes_on: bool = False
    ending: StopReason | None = None  # in place of the turn's own

    @property
    def media(self) -> list[Medium]:
        return [part for part in self.parts if isinstance(part, Medium)]

    def message(self, clean: Callable[[str], str]) -> Message:
        parts: list[str | int] = []
        for part in self.parts:
            if isinstance(part, Medium):
                parts.append(sum(isinstance(earlier, int) for earlier in parts))
            elif parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part:
                parts.append(part)
        return Message("user", tuple(clean(part) if isinstance(part, str) else part for part in parts))


class World(Protocol):
    """Of one episode."""

    def respond(self, turn: Turn) -> Result:
        """Called on a thread of its own."""
        ...

    def show(self, media: Sequence[Medium]) -> None:
        """The last result's media as the model gets them, which may be smaller."""
        ...
