"""Read trajectory lines for display. Their token ids and log-probs, which are most of their bytes, are never parsed."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from reelrl.errors import InputError
from reelrl.files import first_validation_error
from reelrl.types import MediaKind, Reward, ToolCall

# A quote inside a JSON string is escaped, so this matches only an episode's own keys.
_TOKENS = re.compile(rb'"ids": ?\[[^\]]*\], ?"mask": ?\[([^\]]*)\], ?"logprobs": ?\[[^\]]*\]')


class RecordedNote(BaseModel):
    """A RecordedNote says what was done to a row or an episode so that the run could go on."""

    action: str
    reason: str


class RecordedMedium(BaseModel):
    """A RecordedMedium describes an image or a video that the model saw. Its pixels are not stored."""

    kind: MediaKind
    timestamps: tuple[float, ...] = ()
    view_size: tuple[int, int] | None = None
    of: NonNegativeInt | None = None  # of a zoom or a clip: which of the conversation's images, or videos
    box: tuple[float, ...] = ()


class RecordedObservation(BaseModel):
    """A RecordedObservation is what a tool or an environment answered. Its text is part of the episode's."""

    media: tuple[RecordedMedium, ...] = ()


class RecordedEpisode(BaseModel):
    """A RecordedEpisode is one sample of a group."""

    text: str = ""
    tokens: int = 0  # that the model sampled
    stop_reason: str = ""
    reward: Reward = Reward()
    advantage: float = 0.0
    calls: tuple[ToolCall, ...] = ()
    observations: tuple[RecordedObservation, ...] = ()
    notes: tuple[RecordedNote, ...] = ()


class RecordedGroup(BaseModel):
    """A RecordedGroup is one line of a trajectory file. A row that was skipped has no episodes."""

    id: str = ""
    source: str = ""
    modality: str = "text"
    origin: str = ""
    question: str = ""
    answer: Any = None
    accuracy: float | None = None  # in a validation
    media: tuple[RecordedMedium, ...] | None = None  # of the prompt; earlier versions do not record it
    from_env: bool = False
    notes: tuple[RecordedNote, ...] = ()
    episodes: tuple[RecordedEpisode, ...] = ()


def parse_group(line: bytes) -> RecordedGroup:
    """Return a line's group, or raise pydantic's ValidationError if the line is damaged."""
    return RecordedGroup.model_validate_json(_TOKENS.sub(lambda found: b'"tokens":%d' % found[1].count(b"1"), line))


def read_groups(path: Path) -> Iterator[RecordedGroup]:
    """Yield the groups of a trajectory file."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield parse_group(line)
            except ValidationError as error:
                reason = first_validation_error(error)[1]
                raise InputError(f"{path} line {number} is damaged ({reason}); copy the file again") from error
