"""The vocabulary that the stages pass to each other."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

MediaKind = Literal["image", "video"]
KINDS: tuple[MediaKind, ...] = ("image", "video")
Modality = Literal["text", "image", "video"]
ShowProgress = Callable[[str, int, int], None]  # (task, done, total)


def no_progress(task: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class MediaOptions:
    """What a row may say about one medium, under qwen-vl-utils' names."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None
    resized_height: int | None = None
    resized_width: int | None = None
    fps: float | None = None
    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    video_start: float | None = None
    video_end: float | None = None
    sample_fps: float | None = None


@dataclass(frozen=True)
class MediaRef:
    """A medium before decoding: a file or its bytes, or one for each frame of a video given as a frame list."""

    kind: MediaKind
    source: Path | bytes | tuple[Path | bytes, ...]
    options: MediaOptions = MediaOptions()

    @property
    def files(self) -> list[Path]:
        sources = self.source if isinstance(self.source, tuple) else (self.source,)
        return [source for source in sources if isinstance(source, Path)]


@dataclass(frozen=True)
class Medium:
    """Upright RGB pixels, and the range of pixels a frame that the model may resize them to."""

    kind: MediaKind
    frames: tuple[Image, ...]
    timestamps: tuple[float, ...]  # seconds from the video's first frame; empty for an image
    min_pixels: int
    max_pixels: int
    original: Image | None = field(default=None, compare=False)  # of an image that was resized or padded
    coverage: tuple[float, float] = (1, 1)  # the share of the frame's width and height that is not padding
    recovered: str | None = None  # how, and from what, where the first reader failed
    taken_from: int | None = None  # of a zoom or a clip: which of the conversation's images, or videos
    box: tuple[float, ...] = ()  # of a zoom: left, top, right and bottom, as shares of that image

    def caption(self, frame: int) -> str:
        """What stands before a frame of a video that is shown as images."""
        return "\n" * bool(frame) + f"Frame from {round(self.timestamps[frame], 2):g}s:"

    def describe(self) -> dict[str, Any]:
        width, height = self.frames[0].size
        found = {"kind": self.kind, "width": width, "height": height, "timestamps": list(self.timestamps)}
        return found | ({} if self.taken_from is None else {"of": self.taken_from, "box": list(self.box)})


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | int, ...]  # text, or an index into the question's media


@dataclass(frozen=True)
class Question:
    id: str
    source: str
    messages: tuple[Message, ...]
    media: tuple[MediaRef, ...]  # in the order in which the messages use them
    answer: Any
    extra: dict[str, Any] = field(default_factory=dict)
    origin: str = field(default="", compare=False)  # file and row, for messages
    reply: str | None = None  # the row's own last assistant turn, which SFT teaches
    thinking: bool | None = None  # the chat template's `enable_thinking`, where the row sets it
    tools: tuple[dict[str, Any], ...] = ()  # schemas for the chat template to describe

    @property
    def modality(self) -> Modality:
        kinds = {medium.kind for medium in self.media}
        return "video" if "video" in kinds else "image" if kinds else "text"

    @property
    def text(self) -> str:
        """The user's words, without the media."""
        turns = (message.parts for message in self.messages if message.role == "user")
        return "\n".join("".join(part for part in parts if isinstance(part, str)) for parts in turns).strip()

    def without_pixels(self) -> Question:
        return replace(self, media=tuple(replace(ref, source=b"") for ref in self.media))

    @property
    def conversation(self) -> list[dict[str, str]]:
        """The messages as verl writes them, with a marker for each medium."""
        return [
            {
                "role": m.role,
                "content": "".join(p if isinstance(p, str) else f"<{self.media[p].kind}>" for p in m.parts),
            }
            for m in self.messages
        ]


@dataclass
class Prompt:
    """A question encoded for one model. Tensors stay on the CPU between uses."""

    inputs: dict[str, Tensor]  # the processor's output, a batch of one
    features: dict[str, Any] | None = None  # a frozen tower's output, which then stands in for the pixels
    key: int | None = None  # from its question's id

    def __len__(self) -> int:
        return self.inputs["input_ids"].shape[1]

    @property
    def ids(self) -> list[int]:
        return self.inputs["input_ids"][0].tolist()

    @property
    def has_media(self) -> bool:
        return bool(self.features) or len(self.inputs) > 1

    def ids_only(self) -> Prompt:
        return Prompt({"input_ids": self.inputs["input_ids"]})


class StopReason(StrEnum):
    END = "end"  # the model ended its turn
    LENGTH = "length"  # it used up its new tokens
    TURNS = "turns"  # its last turn called a tool, or left its environment unfinished
    CONTEXT = "context"  # the context had no room for more
    TIMEOUT = "timeout"  # its environment did not answer in time
    ERROR = "error"  # its environment failed


@dataclass(frozen=True)
class Reward:
    """A score, or the reason why there is none. An error is never a wrong answer."""

    value: float | None = None
    accuracy: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Note:
    """Something that was done to a row or an episode so that the run could go on."""

    action: Literal["shrunk", "lowered", "left_out", "recovered", "unreadable", "replayed"]
    reason: str


def recoveries(media: Iterable[Medium]) -> list[Note]:
    return [Note("recovered", medium.recovered) for medium in media if medium.recovered]


@dataclass(frozen=True)
class Call:
    """A tool call. One that failed has the error that the model was shown."""

    turn: int  # from 0
    name: str | None
    arguments: str | None  # as JSON
    error: str | None = None


@dataclass(frozen=True)
class Observation:
    """All that stands between two of the model's turns: the tools' results, and the chat template's text."""

    start: int  # in the episode's ids
    encoded: Prompt
    media: tuple[dict[str, Any], ...] = ()  # as `Medium.describe` gives them

    @property
    def end(self) -> int:
        return self.start + len(self.encoded)


@dataclass
class Episode:
    """All that follows the prompt in one sample. `ids`, `mask` and `logprobs` are aligned."""

    ids: list[int]
    mask: list[bool]  # true where the policy chose the token, so that it carries loss
    logprobs: list[float]  # as the sampler recorded them
    entropy: float  # of the sampling distribution, averaged over the tokens
    stop_reason: StopReason
    text: str = ""
    reward: Reward = field(default_factory=Reward)
    advantage: float = 0.0
    calls: list[Call] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    prompt: Prompt | None = None  # its own, where an environment opened it otherwise than the group's first

    @property
    def shown(self) -> list[Observation]:
        """The observations that have media."""
        return [observation for observation in self.observations if observation.encoded.has_media]

    @property
    def last_turn(self) -> list[int]:
        return self.ids[self.observations[-1].end if self.observations else 0 :]

    def after(self, start: int) -> Episode:
        """Its tokens from the start of a turn on."""
        later = [replace(seen, start=seen.start - start) for seen in self.observations if seen.start >= start]
        tokens = self.ids[start:], self.mask[start:], self.logprobs[start:]
        return Episode(*tokens, self.entropy, self.stop_reason, observations=later)

    def observe(self, encoded: Prompt, media: tuple[dict[str, Any], ...] = ()) -> None:
        self.observations.append(Observation(len(self.ids), encoded, media))
        self.ids += encoded.ids
        self.mask += [False] * len(encoded)
        self.logprobs += [0.0] * len(encoded)

    def earn(self, reward: Reward) -> None:
        self.reward = reward if self.ids else Reward(error="the engine gave no tokens")

    def forget_observation(self) -> None:
        """Take back the one that ends the episode."""
        start = self.observations.pop().start
        del self.ids[start:], self.mask[start:], self.logprobs[start:]

    def add_turn(self, turn: Episode) -> None:
        before, count = sum(self.mask), len(turn.ids)
        self.entropy = (self.entropy * before + turn.entropy * count) / (before + count) if before else turn.entropy
        self.ids += turn.ids
        self.mask += turn.mask
        self.logprobs += turn.logprobs
        self.stop_reason = turn.stop_reason


@dataclass
class Group:
    """The samples for one question."""

    question: Question
    prompt: Prompt
    episodes: list[Episode]
    holder: int = 0  # the rank that made it; on the others, the prompt has only its ids
    notes: list[Note] = field(default_factory=list)
    is_observed: bool = False  # whether an environment gave the question its words and media

    @property
    def movable(self) -> bool:
        """Whether another rank can make its pixels again from the question."""
        seen = any(observation.media for episode in self.episodes for observation in episode.observations)
        return not (self.notes or self.is_observed or seen)

    @property
    def scored(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.reward.value is not None]

    @property
    def flat(self) -> bool:
        """Whether the rewards are all equal, so that the group says nothing about which sample was better."""
        return len({episode.reward.value for episode in self.scored}) <= 1


@dataclass(frozen=True)
class Skip:
    question: Question
    reason: str  # names the row


@dataclass
class Batch:
    """What became of some questions: each gave groups, or was skipped."""

    groups: list[Group] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    questions: int = 0

    def add(self, other: Batch) -> None:
        self.groups += other.groups
        self.skips += other.skips
        self.questions += other.questions


def derive_seed(*key: int | str) -> int:
    """A 64-bit seed that depends on the key alone, so that no random state has to be saved or shared."""
    return int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8], "big")
