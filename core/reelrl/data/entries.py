"""Read an image or a video in any of its spellings."""

import base64
import binascii
import dataclasses
import difflib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reelrl.data.values import structured
from reelrl.errors import InputError
from reelrl.types import MediaKind, MediaOptions, MediaRef

Locate = Callable[[MediaKind, str], Path]  # from a path or URL as written to the file here

_STILLS = ("jpg", "jpeg", "png", "bmp", "tif", "tiff", "heic", "avif", "webp")
_FILMS = ("mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "wmv", "flv", "3gp", "mts")
_KINDS: dict[str, MediaKind] = {**dict.fromkeys((*_STILLS, "gif"), "image"), **dict.fromkeys(_FILMS, "video")}
_OPTIONS = {field.name for field in dataclasses.fields(MediaOptions)}
_TARGETS = ("bytes", "image", "video", "image_url", "video_url", "url", "path")
_OTHER_KEYS = {"type", "num_frames", "frames", "raw_fps", *_TARGETS}
_SPAN_WORDS = ("start", "end", "start_time", "end_time")
_IN_SECONDS = ("fps", "sample_fps", "video_start", "video_end")
_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGg|UklGR|R0lGOD)[A-Za-z0-9+/=\s]{40,}")  # JPEG, PNG, WebP, GIF


def kind_by_name(name: Any) -> MediaKind | None:
    if not isinstance(name, str) or len(name) > 4096 or "\n" in name or "." not in name:
        return None
    return _KINDS.get(name.rpartition(".")[2].lower())


def listed(value: Any, kind: MediaKind | None = None) -> list[Any]:
    """A column's entries. One value stands for a list of one, and a list of pictures for one video."""
    entries = value if isinstance(value := structured(value) if kind else value, list) else [value]
    entries = [entry for entry in entries if entry is not None and entry != ""]
    if kind == "video" and entries and all(isinstance(e, str) and e.lower().endswith(_STILLS[:-1]) for e in entries):
        return [entries]
    return entries


def read_entry(kind: MediaKind, entry: Any, locate: Locate, defaults: dict[str, Any] | None = None) -> MediaRef:
    written = entry if isinstance(entry, dict) else {}
    has_rate = kind == "image" or "nframes" in written
    options = _options({k: v for k, v in (defaults or {}).items() if k != "fps" or not has_rate} | written)
    target = _target(entry)
    if kind == "video" and isinstance(target, list):
        if not target:
            raise InputError("a video's list of frames is empty; give its frames or remove the row")
        return MediaRef(kind, tuple(_source("image", _target(frame), locate) for frame in target), options)
    if kind == "image" and kind_by_name(target) == "video":
        raise InputError(f"{target} is a video, and is given as an image; put it in a column named video")
    source = _source(kind, target, locate)
    if kind == "video" and isinstance(source, Path) and not kind_by_name(source.name) and (frames := _frames(source)):
        return MediaRef(kind, frames, options)
    return MediaRef(kind, source, options)


def _target(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    found = [entry[key] for key in _TARGETS if entry.get(key) not in (None, "", b"")]
    return _target(found[0]) if found else entry.get("frames")


def _source(kind: MediaKind, target: Any, locate: Locate) -> Path | bytes:
    if isinstance(target, bytes):
        return target
    if not isinstance(target, str) or not target.strip() or "\0" in target:
        raise InputError(f"a media entry has neither bytes nor a path ({target!r:.40}); give it one or remove the row")
    if target.startswith("data:") or _BASE64.fullmatch(target):
        try:
            return base64.b64decode("".join(target.rpartition("base64,")[2].split()), validate=True)
        except (binascii.Error, ValueError) as error:
            raise InputError("an embedded medium is broken base64; encode it again") from error
    return locate(kind, target.strip())


def _frames(folder: Path) -> tuple[Path, ...]:
    """A folder's pictures, with 9 before 10."""
    try:
        paths = [path for path in folder.iterdir() if kind_by_name(path.name) == "image" and path.name[0] != "."]
    except OSError:
        return ()
    return tuple(sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)))


def _options(entry: dict[str, Any]) -> MediaOptions:
    for key in entry.keys() - _OPTIONS - _OTHER_KEYS:
        if key in _SPAN_WORDS:
            raise InputError(f"a medium has the unknown option {key}; to cut a video, give video_start and video_end")
        if close := difflib.get_close_matches(str(key), _OPTIONS, n=1, cutoff=0.85):
            raise InputError(f"a medium has the unknown option {key}; did you mean {close[0]}?")
    options: dict[str, Any] = {}
    for name in filter(_OPTIONS.__contains__, entry):
        value = entry[name]
        is_number = isinstance(value, int | float) and abs(value) < 2**53
        if not is_number or value < 0 or (value == 0 and name not in ("video_start", "min_pixels", "min_frames")):
            raise InputError(f"a medium has {name} = {value!r}; give a positive number")
        options[name] = float(value) if name in _IN_SECONDS else math.ceil(value)
    if "fps" in options and "nframes" in options:
        raise InputError("a video has both fps and nframes; keep one")
    if ("resized_width" in options) != ("resized_height" in options):
        raise InputError("a medium has only one of resized_width and resized_height; give both")
    return MediaOptions(**options)
