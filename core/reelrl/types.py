"""The immutable values that pass from the data to the trainer: questions, spans, episodes and groups."""

from __future__ import annotations

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Mapping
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
    """Ignore a progress report."""


@dataclass(frozen=True)
class MediaOptions:
    """These are the options that a row may set for one medium, under qwen-vl-utils' names."""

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
class RemoteFile:
    """A RemoteFile is a medium that a row names by URL. It is downloaded to `path` when it is first needed."""

    url: str = field(repr=False)  # it may hold a password
    path: Path


@dataclass(frozen=True)
class MediaRef:
    """A MediaRef points at a medium before decoding: a file or its bytes, or one for each frame of a frame list."""

    kind: MediaKind
    source: Path | bytes | tuple[Path | bytes, ...]
    options: MediaOptions = MediaOptions()
    remote: tuple[RemoteFile, ...] = ()  # those of its files that come from a URL
    edits: tuple[tuple[Callable[..., Medium], tuple[Any, ...]], ...] = ()  # functions to apply, with their arguments

    @property
    def files(self) -> list[Path]:
        sources = self.source if isinstance(self.source, tuple) else (self.source,)
        return [source for source in sources if isinstance(source, Path)]


@dataclass(frozen=True)
class Medium:
    """A Medium holds decoded, upright RGB frames, and the range of pixels that the model may resize a frame to."""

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
    original_size: tuple[int, int] | None = None  # of the upright source, before any resizing or padding
    time_offset: float = 0.0  # the second of the file from which the timestamps count
    exif_orientation: int = 1  # the EXIF tag that was applied to make an image upright

    def caption(self, frame: int) -> str:
        """Return the text that precedes a frame when a video is shown as images."""
        return "\n" * bool(frame) + f"Frame from {round(self.timestamps[frame], 2):g}s:"

    def describe(self) -> dict[str, Any]:
        """Return what a trajectory records of the medium."""
        width, height = self.frames[0].size
        found: dict[str, Any] = {
            "kind": self.kind,
            "width": width,
            "height": height,
            "timestamps": list(self.timestamps),
        }
        original_size = self.original_size or (self.original or self.frames[0]).size
        found |= {"original_size": list(original_size), "coverage": list(self.coverage)}
        found |= {"time_offset": self.time_offset}
        found |= {"exif_orientation": self.exif_orientation} if self.exif_orientation != 1 else {}
        return found | ({} if self.taken_from is None else {"of": self.taken_from, "box": list(self.box)})


@dataclass(frozen=True)
class FunctionCall:
    """A FunctionCall is a tool call that one of a row's assistant turns makes."""

    name: str
    arguments: str  # a JSON object
    id: str = ""


@dataclass(frozen=True)
class Message:
    """A Message is one turn of a question's conversation."""

    role: str
    parts: tuple[str | int, ...]  # text, or an index into the question's media
    reasoning: str = ""  # the thinking before an assistant's text
    calls: tuple[FunctionCall, ...] = ()
    loss: bool = True  # false for an assistant turn that SFT keeps as context only
    name: str = ""  # of the tool whose result this is
    call_id: str = ""  # of the call that this result answers
    unread: str = ""  # the row's other keys on this turn, as a JSON object

    @property
    def text(self) -> str:
        """Return the words, without the media."""
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def texts(self) -> tuple[str, ...]:
        """Return all that the chat template may write of it: the words, the reasoning and each call's arguments."""
        return (self.text, self.reasoning, *(call.arguments for call in self.calls))

    @property
    def is_empty(self) -> bool:
        return not (self.parts or self.reasoning or self.calls)

    def as_dict(self, content: Any, parse_arguments: bool = False) -> dict[str, Any]:
        """Return the message in OpenAI's format, with only the fields that it uses."""
        calls = [
            {"type": "function"}
            | ({"id": call.id} if call.id else {})
            | {"function": {"name": call.name, "arguments": (json.loads if parse_arguments else str)(call.arguments)}}
            for call in self.calls
        ]
        fields = {"reasoning_content": self.reasoning, "tool_calls": calls}
        fields |= {"name": self.name, "tool_call_id": self.call_id}
        used = {key: value for key, value in fields.items() if value}
        return {"role": self.role, "content": content} | used | ({} if self.loss else {"loss": False})


@dataclass(frozen=True)
class Question:
    """A Question is one row of a data set, in the same shape whatever its file's layout was."""

    id: str
    source: str
    messages: tuple[Message, ...]
    media: tuple[MediaRef, ...]  # in the order in which the messages use them
    answer: Any
    extra: dict[str, Any] = field(default_factory=dict)
    origin: str = field(default="", compare=False)  # file and row, for messages
    problem: str | None = field(default=None, kw_only=True)  # why its row can't be used; it is then skipped
    reply: Message | None = None  # the row's own last assistant turn, which SFT teaches
    thinking: bool | None = None  # the chat template's `enable_thinking`, where the row sets it
    tools: tuple[dict[str, Any], ...] = ()  # schemas for the chat template to describe
    unused_columns: tuple[str, ...] = field(default=(), compare=False)  # the keys of `extra` that were columns
    warnings: tuple[str, ...] = field(default=(), compare=False)  # the data warnings that only the raw row shows
    is_plain_prompt: bool = field(default=False, compare=False)  # the row's `prompt` was text, and not messages

    @property
    def modality(self) -> Modality:
        kinds = {medium.kind for medium in self.media}
        return "video" if "video" in kinds else "image" if kinds else "text"

    @property
    def text(self) -> str:
        """Return the user's words, without the media."""
        return "\n".join(message.text for message in self.messages if message.role == "user").strip()

    @property
    def turns(self) -> tuple[Message, ...]:
        """Return the messages, and then the row's own reply."""
        return (*self.messages, self.reply) if self.reply else self.messages

    def edit_media(self, edit: Callable[..., Medium], *arguments: Any) -> Question:
        """Return the question with `edit(medium, *arguments)` applied to each of its media once that is decoded.

        Episodes that give the same function and equal arguments share one prompt, which is encoded once.
        """
        return replace(self, media=tuple(replace(ref, edits=(*ref.edits, (edit, arguments))) for ref in self.media))

    def without_pixels(self) -> Question:
        return replace(self, media=tuple(replace(ref, source=b"", remote=(), edits=()) for ref in self.media))

    @property
    def conversation(self) -> list[dict[str, Any]]:
        """Return the messages as verl writes them, with a marker for each medium."""
        return [
            m.as_dict("".join(p if isinstance(p, str) else f"<{self.media[p].kind}>" for p in m.parts))
            for m in self.messages
        ]


@dataclass(frozen=True)
class EncodedMedia:
    """The processor's output for the media in one span. Two are equal when their pixels are."""

    digest: bytes
    descriptions: tuple[dict[str, Any], ...] = field(compare=False)  # from `Medium.describe`
    position_count: int = field(compare=False)  # under Qwen's M-RoPE, fewer than the span's tokens
    positions: Tensor | None = field(default=None, compare=False)  # [axes, tokens], counted from the span's start
    inputs: Mapping[str, Tensor] = field(default_factory=dict, compare=False)  # all but `input_ids`, on the CPU
    features: Mapping[str, Any] | None = field(default=None, compare=False)  # an old checkpoint's, in place of pixels

    @property
    def nbytes(self) -> int:
        """Return the size of the inputs, most of which is the pixels."""
        return sum(tensor.nbytes for tensor in self.inputs.values())

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Leave the tensors out of a pickle, so that pixels never travel between ranks."""
        return type(self), (self.digest, self.descriptions, self.position_count)


@dataclass(frozen=True)
class Span:
    """A Span is a run of tokens that follows its parent: a prompt, a reply, or an observation between two replies.

    Spans form a tree whose root is the prompt. They compare by `key`, a hash of everything from the root on, so that
    equal prefixes are found, computed and cached once.
    """

    parent: Span | None = field(compare=False, repr=False)
    tokens: tuple[int, ...] = field(compare=False)
    media: EncodedMedia | None = field(default=None, compare=False, repr=False)
    key: bytes = field(init=False, repr=False)
    start: int = field(init=False, compare=False)  # the number of tokens before it
    first_position: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        parent = self.parent
        key = hashlib.sha256(parent.key if parent else bytes(32))
        key.update(self.media.digest if self.media else bytes(32))
        key.update(array("q", self.tokens))
        object.__setattr__(self, "key", key.digest())
        object.__setattr__(self, "start", parent.end if parent else 0)
        object.__setattr__(self, "first_position", parent.next_position if parent else 0)

    @property
    def end(self) -> int:
        """Return the length of the whole sequence up to this span's last token."""
        return self.start + len(self.tokens)

    @property
    def next_position(self) -> int:
        """Return the position id of the token that follows this span."""
        return self.first_position + (self.media.position_count if self.media else len(self.tokens))

    @property
    def path(self) -> list[Span]:
        """Return the spans from the prompt to this one."""
        spans = [self]
        while parent := spans[-1].parent:
            spans.append(parent)
        return spans[::-1]

    @property
    def all_tokens(self) -> list[int]:
        """Return the token ids from the prompt's first to this span's last."""
        return [token for span in self.path for token in span.tokens]


class StopReason(StrEnum):
    """A StopReason says why a reply or an episode ended."""

    END = "end"  # the model ended its turn
    LENGTH = "length"  # it used up its new tokens
    TURNS = "turns"  # its last turn called a tool, or left its environment unfinished
    CONTEXT = "context"  # the context had no room for more
    TIMEOUT = "timeout"  # its environment did not answer in time
    ERROR = "error"  # its environment failed


@dataclass(frozen=True)
class Completion:
    """A Completion is one reply exactly as it was sampled. The ancestors of its span are its context."""

    span: Span
    logprobs: tuple[float, ...]  # as the engine gave them, one for each token
    stop_reason: StopReason = StopReason.END
    entropy: float = 0.0  # of the sampling distribution, averaged over the tokens
    version: int = 0  # the number of optimizer steps behind the weights that sampled it


@dataclass(frozen=True)
class Reward:
    """A Reward is a score, or the reason why there is none. An error never counts as a wrong answer."""

    value: float | None = None
    accuracy: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    answer: str | None = None  # as a built-in reward found it in the reply; several are joined by " | "
    no_answer: str | None = None  # why it found none
    not_applicable: tuple[str, ...] = ()  # the parts whose function returned None, as TRL's do for another task's rows


@dataclass(frozen=True)
class Event:
    """An Event records something that was done to a row or an episode so that the run could go on."""

    action: Literal["shrunk", "lowered", "left_out", "recovered", "unreadable", "replayed", "truncated"]
    reason: str


def recovery_events(media: Iterable[Medium]) -> list[Event]:
    """Return an event for each medium that only a fallback decoder could read."""
    return [Event("recovered", medium.recovered) for medium in media if medium.recovered]


@dataclass(frozen=True)
class ToolCall:
    """A ToolCall is a call that the model wrote. One that failed has the error that the model was shown."""

    turn: int  # from 0
    name: str | None
    arguments: str | None  # as JSON
    error: str | None = None


@dataclass(frozen=True)
class Episode:
    """An Episode is one sample for a question: the model's replies in the order of sampling, and their reward.

    Each reply follows the last, unless an agent has rewritten its history. The episode then has several branches.
    """

    completions: tuple[Completion, ...]
    reward: Reward = Reward()
    stop_reason: StopReason = StopReason.END
    text: str = ""  # all that follows the prompt, decoded
    calls: tuple[ToolCall, ...] = ()
    events: tuple[Event, ...] = ()

    @property
    def spans(self) -> list[Span]:
        """Return the prompt, and then the replies with the observations between them, up to the last reply."""
        return self.completions[-1].span.path if self.completions else []

    @property
    def branch_turns(self) -> list[list[int]]:
        """Return the indices of each branch's completions. A reply that several branches hold counts in the first."""
        branches: list[list[int]] = []
        by_tip: dict[Span, list[int]] = {}
        for turn, completion in enumerate(self.completions):
            ancestor = completion.span.parent
            while ancestor and ancestor not in by_tip:
                ancestor = ancestor.parent
            if ancestor:
                branch = by_tip.pop(ancestor)
            else:
                branches.append(branch := [])
            branch.append(turn)
            by_tip[completion.span] = branch
        return branches

    @property
    def branches(self) -> list[Episode]:
        """Return an episode for each branch. Any other replies among its spans are only its context."""
        return [replace(self, completions=tuple(self.completions[n] for n in turns)) for turns in self.branch_turns]

    @property
    def observations(self) -> list[Span]:
        """Return the spans between the replies: the environment's answers, in the chat template's text."""
        return self.spans[2::2]

    @property
    def response_length(self) -> int:
        """Return the number of tokens that the model sampled."""
        return sum(len(completion.span.tokens) for completion in self.completions)

    @property
    def entropy(self) -> float:
        """Return the mean entropy over the sampled tokens."""
        total = sum(completion.entropy * len(completion.span.tokens) for completion in self.completions)
        return total / max(1, self.response_length)


@dataclass(frozen=True)
class Group:
    """A Group holds the episodes that were sampled for one question."""

    question: Question
    prompt: Span  # the first episode's; an environment may open the others differently
    episodes: tuple[Episode, ...]
    events: tuple[Event, ...] = ()
    owner: int = 0  # the rank that sampled it, which alone has its pixels
    from_env: bool = False  # whether an environment gave the question its words and media
    greedy: Episode | None = None  # the greedily decoded episode that ReMax takes as its baseline; it is not trained on

    @property
    def has_zero_variance(self) -> bool:
        """Return whether all rewards are equal, so that the group says nothing about which sample was better."""
        return len({episode.reward.value for episode in self.episodes} - {None}) <= 1


@dataclass(frozen=True)
class Skip:
    """A Skip is a question that could not be used."""

    question: Question
    reason: str  # names the row


@dataclass(frozen=True)
class RolloutBatch:
    """A RolloutBatch holds what became of some questions: each gave groups, or was skipped."""

    groups: tuple[Group, ...] = ()
    skips: tuple[Skip, ...] = ()
    questions: tuple[Question, ...] = ()  # as they were drawn from the data
    metrics: Mapping[str, float] = field(default_factory=dict)  # the engine's, while it sampled them

    def __add__(self, other: RolloutBatch) -> RolloutBatch:
        return RolloutBatch(self.groups + other.groups, self.skips + other.skips, self.questions + other.questions)


def derive_seed(*key: int | str) -> int:
    """Return a 64-bit seed that depends on the key alone, so that no random state has to be saved or shared."""
    return int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8], "big")
