"""Parse a conversation in any supported format, and match its media to the <image> and <video> markers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reelrl.data.turn_fields import as_json_text, check_part, read_calls, read_turn_fields, split_thinking
from reelrl.data.values import clean_text, parse_structured
from reelrl.errors import InputError, count
from reelrl.types import KINDS, MediaKind, MediaRef, Message

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}
_ROLES |= dict.fromkeys(("observation", "tool_response", "function", "function_response", "ipython"), "tool")
_CALL_ROLES = ("tool_call", "function_call")  # ms-swift's and LLaMA-Factory's turns, whose content is a call
_INCOMPLETE = "a message in the prompt lacks its role or content; give each as {role, content}"
_MARKER = re.compile(r"<(image|video)>")
_PART_KINDS: dict[str, MediaKind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}


@dataclass(frozen=True)
class RawMessage:
    """A RawMessage is a chat message as the row stores it, before its media markers are resolved."""

    role: str
    content: Any  # text with markers, or a list of parts
    details: Message | None = None  # its loss flag, reasoning and tool calls

    def with_parts(self, parts: tuple[str | int, ...]) -> Message:
        """Return the finished message."""
        return replace(self.details, parts=parts) if self.details else Message(self.role, parts)

    @property
    def is_answer(self) -> bool:
        """Return whether an assistant turn may be taken for the right answer: it is learnt, and calls no tool."""
        return not self.details or (self.details.loss and not self.details.calls)


@dataclass
class _MediaSlot:
    """A _MediaSlot marks a position in a message. Without an entry, it takes the row's next media item of its kind."""

    kind: MediaKind
    entry: Any = None


def read_turns(prompt: Any) -> list[RawMessage]:
    """Parse a prompt cell, which may be plain text, a list of messages, or such a list serialized as text."""
    parsed = parse_structured(prompt)
    items = parsed if isinstance(parsed, list) else [parsed]
    if isinstance(prompt, str) and not any(isinstance(m, dict) and m.keys() & {"role", "from", "human"} for m in items):
        if re.match(r"\[\{['\"](?:role|content|from)['\"]:", prompt):
            raise InputError("the prompt starts as a list of messages, and is cut or broken; write it as JSON")
        items = [{"role": "user", "content": prompt}] if prompt.strip() else []
    elif isinstance(prompt, int | float):
        items = [{"role": "user", "content": str(prompt)}]
    if not items:
        raise InputError("the prompt is empty; give a question or remove the row")
    turns: list[RawMessage] = []
    for item in items:
        turns += _parse_message(item)
        if _role_of(item) in _CALL_ROLES and len(turns) > 1 and turns[-2].role == "assistant":
            turns[-2:] = [_join_calls(*turns[-2:])]
    return turns


def read_reply_turns(cell: list[Any]) -> list[RawMessage]:
    """Parse a reply column's messages. They continue the prompt; if they repeat it, the last is the reply."""
    turns = read_turns(cell)
    if turns[0].role == "assistant":
        return turns
    return turns[-1:] if turns[-1].role == "assistant" else [RawMessage("assistant", turns[-1].content)]


def _role_of(message: Any) -> str | None:
    role = message.get("role", message.get("from")) if isinstance(message, dict) else None
    return role.strip().lower() if isinstance(role, str) else None


def _parse_message(message: Any) -> list[RawMessage]:
    match message:
        case {"role": str(role), **fields} | {"from": str(role), **fields}:
            content = fields.pop("content" if "content" in fields else "value", None)
            return [_parse_turn(role, content, fields)]
        case {"human": user_content, "assistant": reply, **fields}:
            return [RawMessage("user", user_content), _parse_turn("assistant", reply, fields)]
        case [str(user_content), str(reply)]:
            return [RawMessage("user", user_content), RawMessage("assistant", reply)]
        case {"human": user_content, **fields}:
            return [_parse_turn("user", user_content, fields)]
    raise InputError(_INCOMPLETE)


def _parse_turn(role: str, content: Any, fields: dict[Any, Any]) -> RawMessage:
    name = role.strip().lower()
    if name not in (*_ROLES, *_CALL_ROLES):  # chat templates would drop the message
        raise InputError(f"a message has the role {role!r}; use system, user, assistant or tool")
    details = read_turn_fields(_ROLES.get(name, "assistant"), fields)
    if name in _CALL_ROLES and content is not None:
        thought, calls = split_thinking(content) if str(content).lstrip().startswith("<think>") else (None, content)
        details = replace(details, calls=details.calls + read_calls(calls))
        details, content = _with_reasoning(details, thought), ""
    elif content is None:
        if details.is_empty:
            raise InputError(_INCOMPLETE)
        content = ""
    elif details.role == "tool" and not isinstance(content, str) and not _are_parts(content):
        content = as_json_text(content)
    elif details.reasoning and isinstance(content, str):
        thought, content = split_thinking(content)
        details = _with_reasoning(details, thought)
    return RawMessage(details.role, str(content) if isinstance(content, int | float) else content, details)


def _with_reasoning(message: Message, reasoning: str | None) -> Message:
    if not (reasoning := clean_text(reasoning or "")):
        return message
    if message.reasoning not in ("", reasoning):
        raise InputError("an assistant turn has its reasoning twice, in different words; keep one")
    return replace(message, reasoning=reasoning)


def _join_calls(turn: RawMessage, calls: RawMessage) -> RawMessage:
    """Add a turn of tool calls to the assistant turn before it, since a chat template writes them as one."""
    first, second = turn.with_parts(()), calls.with_parts(())
    if first.loss != second.loss:
        raise InputError("an assistant turn and its tool calls have different loss flags; give them the same")
    joined = replace(first, calls=first.calls + second.calls, unread=first.unread or second.unread)
    return replace(turn, details=_with_reasoning(joined, second.reasoning))


def _are_parts(content: Any) -> bool:
    """Tell the parts of a tool's message from a result that is itself a list or a mapping."""
    items = content if isinstance(content, list) else [content]
    return bool(items) and all(
        isinstance(item, dict)
        and (item.get("type") in ("text", *_PART_KINDS) or item.keys() == {"text"} or item.keys() & _PART_KINDS.keys())
        for item in items
    )


def _segments(content: Any, markers: bool = True) -> list[str | _MediaSlot]:
    if isinstance(content, str):
        split = _MARKER.split(clean_text(content)) if markers else [clean_text(content)]
        return [_MediaSlot(_PART_KINDS[segment]) if i % 2 else segment for i, segment in enumerate(split) if segment]
    segments: list[str | _MediaSlot] = []
    for part in content if isinstance(content, list) else [content]:
        keys = part.keys() if isinstance(part, dict) else set()
        name = part["type"] if "type" in keys else next((key for key in ("text", *_PART_KINDS) if key in keys), None)
        if name == "text" and isinstance(part.get("text"), str):
            check_part(part)
            segments += _segments(part["text"], markers)
        elif isinstance(name, str) and name in _PART_KINDS:
            has_source = any(part.get(key) for key in (*_PART_KINDS, "url", "path", "bytes"))
            segments.append(_MediaSlot(_PART_KINDS[name], part if has_source else None))
        else:
            raise InputError("a message's content is neither text nor parts of type text, image or video; correct it")
    return segments


def has_media(turn: RawMessage) -> bool:
    """Return whether a message contains a media marker or a media part."""
    return any(isinstance(segment, _MediaSlot) for segment in _segments(turn.content))


def text_of(turn: RawMessage) -> str:
    """Return the text of an assistant message. Raise InputError if it contains media."""
    segments = _segments(turn.content, markers=False)
    if not all(isinstance(segment, str) for segment in segments):
        raise InputError("an assistant turn holds media; give it only text")
    return "".join(map(str, segments))


def place_media(
    turns: list[RawMessage], entries: dict[MediaKind, list[Any]], read: Callable[[MediaKind, Any], MediaRef]
) -> tuple[tuple[Message, ...], tuple[MediaRef, ...]]:
    """Assign the row's media to the markers in order, and return the messages and their media.

    Media without markers go at the start of the first user message. As in verl, a row without media keeps markers as
    plain text.
    """
    contents = [_segments(turn.content, any(entries.values())) for turn in turns]
    slots = [
        segment
        for segments in contents
        for segment in segments
        if isinstance(segment, _MediaSlot) and segment.entry is None
    ]
    if not entries["image"] and len(slots) == len(entries["video"]):  # LLaVA marks a video as <image>
        for slot in slots:
            slot.kind = "video"
    unmarked = []
    for kind in KINDS:
        of_kind = [slot for slot in slots if slot.kind == kind]
        if of_kind and len(of_kind) != len(entries[kind]):
            raise InputError(
                f"the prompt has {count(len(of_kind), f'<{kind}> marker')} but the row has "
                f"{count(len(entries[kind]), kind)}; give one marker for each {kind}"
            )
        for slot, entry in zip(of_kind, entries[kind], strict=False):
            slot.entry = entry
        if not any(
            isinstance(segment, _MediaSlot) and segment.kind == kind for segments in contents for segment in segments
        ):
            unmarked += [_MediaSlot(kind, entry) for entry in entries[kind]]
    user_content = [segments for turn, segments in zip(turns, contents, strict=True) if turn.role == "user"]
    if not any(isinstance(segment, _MediaSlot) or segment.strip() for segments in user_content for segment in segments):
        raise InputError("the prompt is empty: no user message has any content; give a question or remove the row")
    user_content[0][:0] = unmarked
    media: list[MediaRef] = []
    messages = []
    for turn, segments in zip(turns, contents, strict=True):
        parts: list[str | int] = []
        for segment in segments:
            if isinstance(segment, _MediaSlot):
                parts.append(len(media))
                media.append(read(segment.kind, segment.entry))
            elif parts and isinstance(parts[-1], str):
                parts[-1] += segment
            # Some layouts put a line break after the media that open a message. The chat template handles that.
            elif text := segment.lstrip("\r\n") if parts and all(isinstance(part, int) for part in parts) else segment:
                parts.append(text)
        messages.append(turn.with_parts(tuple(parts)))
    return tuple(messages), tuple(media)
