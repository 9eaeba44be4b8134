"""Parse a conversation in any supported format, and match its media to the <image> and <video> markers."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reelrl.data.values import clean_text, parse_structured
from reelrl.errors import InputError, count
from reelrl.types import KINDS, MediaKind, MediaRef, Message

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool", "tool_response": "tool"}
_MARKER = re.compile(r"<(image|video)>")
_PART_KINDS: dict[str, MediaKind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}


@dataclass(frozen=True)
class RawMessage:
    """A RawMessage is a chat message as the row stores it, before its media markers are resolved."""

    role: str
    content: Any  # text with markers, or a list of parts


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
    return [turn for item in items for turn in _parse_message(item)]


def _parse_message(message: Any) -> list[RawMessage]:
    match message:
        case {"tool_calls": [_, *_]}:
            raise InputError("a message has tool_calls; write the calls in its content, as the model would")
        case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
            if (known := _ROLES.get(role.strip().lower())) is None:  # chat templates would drop the message
                raise InputError(f"a message has the role {role!r}; use system, user, assistant or tool")
            return [RawMessage(known, str(content) if isinstance(content, int | float) else content)]
        case {"human": user_content, "assistant": reply} | [str(user_content), str(reply)]:
            return [RawMessage("user", user_content), RawMessage("assistant", reply)]
        case {"human": user_content}:
            return [RawMessage("user", user_content)]
    raise InputError("a message in the prompt lacks its role or content; give each as {role, content}")


def _segments(content: Any, markers: bool = True) -> list[str | _MediaSlot]:
    if isinstance(content, str):
        split = _MARKER.split(clean_text(content)) if markers else [clean_text(content)]
        return [_MediaSlot(_PART_KINDS[segment]) if i % 2 else segment for i, segment in enumerate(split) if segment]
    segments: list[str | _MediaSlot] = []
    for part in content if isinstance(content, list) else [content]:
        keys = part.keys() if isinstance(part, dict) else set()
        name = part["type"] if "type" in keys else next((key for key in ("text", *_PART_KINDS) if key in keys), None)
        if name == "text" and isinstance(part.get("text"), str):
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
        messages.append(Message(turn.role, tuple(parts)))
    return tuple(messages), tuple(media)
