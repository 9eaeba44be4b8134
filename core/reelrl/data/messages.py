"""Read a conversation in any of its spellings, and give each medium its place in it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reelrl.data.values import clean_text, structured
from reelrl.errors import InputError, count
from reelrl.types import KINDS, MediaKind, MediaRef, Message

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool", "tool_response": "tool"}
_MARKER = re.compile(r"<(image|video)>")
_PART_KINDS: dict[str, MediaKind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}


@dataclass(frozen=True)
class Turn:
    role: str
    content: Any  # text with markers, or a list of parts


@dataclass
class _Slot:
    """A medium's place. It takes the row's next one of its kind, unless it came with an entry of its own."""

    kind: MediaKind
    entry: Any = None


def read_turns(prompt: Any) -> list[Turn]:
    parsed = structured(prompt)
    items = parsed if isinstance(parsed, list) else [parsed]
    if isinstance(prompt, str) and not any(isinstance(m, dict) and m.keys() & {"role", "from", "human"} for m in items):
        if re.match(r"\[\{['\"](?:role|content|from)['\"]:", prompt):
            raise InputError("the prompt starts as a list of messages, and is cut or broken; write it as JSON")
        items = [{"role": "user", "content": prompt}] if prompt.strip() else []
    elif isinstance(prompt, int | float):
        items = [{"role": "user", "content": str(prompt)}]
    if not items:
        raise InputError("the prompt is empty; give a question or remove the row")
    return [turn for item in items for turn in _turns(item)]


def _turns(message: Any) -> list[Turn]:
    match message:
        case {"tool_calls": [_, *_]}:
            raise InputError("a message has tool_calls; write the calls in its content, as the model would")
        case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
            if (known := _ROLES.get(role.strip().lower())) is None:  # chat templates would drop the message
                raise InputError(f"a message has the role {role!r}; use system, user, assistant or tool")
            return [Turn(known, str(content) if isinstance(content, int | float) else content)]
        case {"human": asked, "assistant": said} | [str(asked), str(said)]:
            return [Turn("user", asked), Turn("assistant", said)]
        case {"human": asked}:
            return [Turn("user", asked)]
    raise InputError("a message in the prompt lacks its role or content; give each as {role, content}")


def _pieces(content: Any, markers: bool = True) -> list[str | _Slot]:
    if isinstance(content, str):
        split = _MARKER.split(clean_text(content)) if markers else [clean_text(content)]
        return [_Slot(_PART_KINDS[piece]) if i % 2 else piece for i, piece in enumerate(split) if piece]
    pieces: list[str | _Slot] = []
    for part in content if isinstance(content, list) else [content]:
        keys = part.keys() if isinstance(part, dict) else set()
        name = part["type"] if "type" in keys else next((key for key in ("text", *_PART_KINDS) if key in keys), None)
        if name == "text" and isinstance(part.get("text"), str):
            pieces += _pieces(part["text"], markers)
        elif isinstance(name, str) and name in _PART_KINDS:
            is_own = any(part.get(key) for key in (*_PART_KINDS, "url", "path", "bytes"))
            pieces.append(_Slot(_PART_KINDS[name], part if is_own else None))
        else:
            raise InputError("a message's content is neither text nor parts of type text, image or video; correct it")
    return pieces


def has_media(turn: Turn) -> bool:
    return any(isinstance(piece, _Slot) for piece in _pieces(turn.content))


def text_of(turn: Turn) -> str:
    pieces = _pieces(turn.content, markers=False)
    if not all(isinstance(piece, str) for piece in pieces):
        raise InputError("an assistant turn holds media; give it only text")
    return "".join(map(str, pieces))


def place_media(
    turns: list[Turn], entries: dict[MediaKind, list[Any]], read: Callable[[MediaKind, Any], MediaRef]
) -> tuple[tuple[Message, ...], tuple[MediaRef, ...]]:
    """Markers take the media in order, across all messages. As in verl, a row without media has no markers."""
    contents = [_pieces(turn.content, any(entries.values())) for turn in turns]
    slots = [piece for pieces in contents for piece in pieces if isinstance(piece, _Slot) and piece.entry is None]
    if not entries["image"] and len(slots) == len(entries["video"]):  # LLaVA marks a video as <image>
        for slot in slots:
            slot.kind = "video"
    unmarked = []
    for kind in KINDS:
        own = [slot for slot in slots if slot.kind == kind]
        if own and len(own) != len(entries[kind]):
            raise InputError(
                f"the prompt has {count(len(own), f'<{kind}> marker')} but the row has "
                f"{count(len(entries[kind]), kind)}; give one marker for each {kind}"
            )
        for slot, entry in zip(own, entries[kind], strict=False):
            slot.entry = entry
        if not any(isinstance(piece, _Slot) and piece.kind == kind for pieces in contents for piece in pieces):
            unmarked += [_Slot(kind, entry) for entry in entries[kind]]
    asked = [pieces for turn, pieces in zip(turns, contents, strict=True) if turn.role == "user"]
    if not any(isinstance(piece, _Slot) or piece.strip() for pieces in asked for piece in pieces):
        raise InputError("the prompt is empty: no user's message says anything; give a question or remove the row")
    asked[0][:0] = unmarked
    media: list[MediaRef] = []
    messages = []
    for turn, pieces in zip(turns, contents, strict=True):
        parts: list[str | int] = []
        for piece in pieces:
            if isinstance(piece, _Slot):
                parts.append(len(media))
                media.append(read(piece.kind, piece.entry))
            elif parts and isinstance(parts[-1], str):
                parts[-1] += piece
            # Some layouts put a line break after the media that open a message. That is the chat template's business.
            elif text := piece.lstrip("\r\n") if parts and all(isinstance(part, int) for part in parts) else piece:
                parts.append(text)
        messages.append(Message(turn.role, tuple(parts)))
    return tuple(messages), tuple(media)
