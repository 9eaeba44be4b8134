"""Turn one row in verl's layout into a Question."""

import base64
import binascii
import dataclasses
import difflib
import math
import re
from pathlib import Path
from typing import Any

from reelrl.errors import InputError
from reelrl.types import MediaKind, MediaOptions, MediaRef, Message, Question

COLUMNS = ("prompt", "messages", "images", "videos", "data_source", "reward_model", "extra_info")
NO_SOURCE = "default"
_KINDS: tuple[MediaKind, ...] = ("image", "video")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MARKER = re.compile(r"<(image|video)>")
_OPTIONS = {field.name for field in dataclasses.fields(MediaOptions)}
_OTHER_KEYS = {"type", "image", "video", "bytes", "path", "num_frames", "frames", "raw_fps"}
_IN_SECONDS = ("fps", "sample_fps", "video_start", "video_end")


def parse_row(row: dict[str, Any], *, fallback_id: str, origin: str, media_root: Path) -> Question:
    row = _without_nulls(row)
    try:
        refs = {kind: media_refs(row, kind, media_root) for kind in _KINDS}
        messages, media = _messages(row.get("prompt") or row.get("messages"), refs)
        extra, reward_model = _mapping(row, "extra_info"), _mapping(row, "reward_model")
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    source = str(row.get("data_source", NO_SOURCE))
    identity = str(extra.get("id", fallback_id))
    return Question(identity, source, messages, media, reward_model.get("ground_truth"), extra, origin)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each row of a struct column every key, as null where the row had none."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _mapping(row: dict[str, Any], column: str) -> dict[str, Any]:
    value = row.get(column, {})
    if not isinstance(value, dict):
        raise InputError(f"{column} is a {type(value).__name__}; store it as a struct")
    return value


def media_refs(row: dict[str, Any], kind: MediaKind, root: Path) -> list[MediaRef]:
    entries = _without_nulls(row).get(f"{kind}s", [])
    return [_media_ref(kind, entry, root) for entry in (entries if isinstance(entries, list) else [entries])]


def _media_ref(kind: MediaKind, entry: Any, root: Path) -> MediaRef:
    options = _options(entry) if isinstance(entry, dict) else MediaOptions()
    if kind == "image":
        return MediaRef(kind, _locate(entry, root), options)
    target = entry.get("video", entry) if isinstance(entry, dict) else entry
    if target == []:
        raise InputError("a video's list of frames is empty; give its frames or remove the row")
    source = tuple(_locate(frame, root) for frame in target) if isinstance(target, list) else _locate(target, root)
    return MediaRef(kind, source, options)


def _locate(entry: Any, root: Path) -> Path | bytes:
    if isinstance(entry, dict):
        entry = next((entry[key] for key in ("bytes", "image", "image_url", "url", "path") if key in entry), None)
        return _locate(entry, root)
    if isinstance(entry, bytes):
        return entry
    if not isinstance(entry, str) or not entry:
        raise InputError("a media entry has neither bytes nor a path; give it one or remove the row")
    if entry.startswith("data:"):
        try:
            return base64.b64decode(entry.partition("base64,")[2])
        except binascii.Error as error:
            raise InputError("a data: URI holds broken base64; encode the medium again") from error
    if re.match(r"https?://", entry):
        raise InputError(f"{entry} is a URL, and URLs in rows are not fetched; download it and give its path")
    return root / entry.removeprefix("file://")


def _options(entry: dict[str, Any]) -> MediaOptions:
    for key in entry.keys() - _OPTIONS - _OTHER_KEYS:
        if close := difflib.get_close_matches(key, _OPTIONS, n=1, cutoff=0.85):
            raise InputError(f"a medium has the unknown option {key}; did you mean {close[0]}?")
    options: dict[str, Any] = {}
    for name in filter(_OPTIONS.__contains__, entry):
        value = entry[name]
        is_number = isinstance(value, int | float) and math.isfinite(value)
        if not is_number or value < 0 or (value == 0 and name not in ("video_start", "min_pixels", "min_frames")):
            raise InputError(f"a medium has {name} = {value!r}; give a positive number")
        options[name] = value if name in _IN_SECONDS else math.ceil(value)
    if "fps" in options and "nframes" in options:
        raise InputError("a video has both fps and nframes; keep one")
    return MediaOptions(**options)


def _messages(prompt: Any, refs: dict[MediaKind, list[MediaRef]]) -> tuple[tuple[Message, ...], tuple[MediaRef, ...]]:
    """Pair markers with media in order, across all messages."""
    if isinstance(prompt, str) and prompt.strip():
        prompt = [{"role": "user", "content": prompt}]
    if not prompt or not isinstance(prompt, list):
        raise InputError("the prompt is empty; give a list of {role, content} or remove the row")
    has_media = any(refs.values())
    slots: list[MediaKind] = []
    messages = []
    for message in prompt:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str) or "content" not in message:
            raise InputError("a message in the prompt lacks its role or content; give each as {role, content}")
        if message["role"] not in _ROLES:  # chat templates drop a message whose role they don't know
            raise InputError(f"a message has the role {message['role']!r}; use {', '.join(_ROLES)}")
        parts: list[str | int] = []
        for kind, text in _pieces(message["content"], has_media):
            if kind:
                parts.append(len(slots))
                slots.append(kind)
            elif text:
                parts.append(text)
        messages.append(Message(message["role"], tuple(parts)))
    for kind in _KINDS:
        if (markers := slots.count(kind)) != len(refs[kind]):
            raise InputError(
                f"the prompt has {_count(markers, f'<{kind}> marker')} but the row has "
                f"{_count(len(refs[kind]), kind)}; give one marker for each {kind}"
            )
    unused = {kind: iter(refs[kind]) for kind in _KINDS}
    return tuple(messages), tuple(next(unused[kind]) for kind in slots)


def _pieces(content: Any, has_media: bool) -> list[tuple[Any, str]]:
    """(kind, "") for each medium and (None, text) for the rest. As in verl, a row without media has no markers."""
    if isinstance(content, str):
        split = _MARKER.split(content) if has_media else [content]
        return [(piece, "") if i % 2 else (None, piece) for i, piece in enumerate(split)]
    pieces: list[tuple[Any, str]] = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _KINDS:
            pieces.append((kind, ""))
        elif kind == "text" and isinstance(part.get("text"), str):
            pieces += _pieces(part["text"], has_media)
        else:
            raise InputError("a message's content is neither text nor parts of type text, image or video; correct it")
    return pieces


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
