"""Parse a row's image and video entries (paths, URLs, bytes, base64 or structs) into MediaRefs."""

import base64
import binascii
import dataclasses
import difflib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reelrl.data.values import parse_structured
from reelrl.errors import InputError
from reelrl.types import MediaKind, MediaOptions, MediaRef, RemoteFile

Locate = Callable[[MediaKind, str], Path | RemoteFile]  # resolves a row's path or URL

_IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "bmp", "tif", "tiff", "heic", "avif", "webp")
_VIDEO_SUFFIXES = ("mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "wmv", "flv", "3gp", "mts")
_KINDS: dict[str, MediaKind] = {
    **dict.fromkeys((*_IMAGE_SUFFIXES, "gif"), "image"),
    **dict.fromkeys(_VIDEO_SUFFIXES, "video"),
}
_OPTIONS = {field.name for field in dataclasses.fields(MediaOptions)}
_SOURCE_KEYS = ("bytes", "image", "video", "image_url", "video_url", "url", "path")
_OTHER_KEYS = {"type", "num_frames", "frames", "raw_fps", *_SOURCE_KEYS}
_MISNAMED_SPAN_KEYS = ("start", "end", "start_time", "end_time")
_FLOAT_OPTIONS = ("fps", "sample_fps", "video_start", "video_end")
_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGg|UklGR|R0lGOD)[A-Za-z0-9+/=\s]{40,}")  # JPEG, PNG, WebP, GIF


def kind_by_name(name: Any) -> MediaKind | None:
    """Return "image" or "video" according to a file name's extension, or None for anything else."""
    if not isinstance(name, str) or len(name) > 4096 or "\n" in name or "." not in name:
        return None
    return _KINDS.get(name.rpartition(".")[2].lower())


def as_entries(value: Any, kind: MediaKind | None = None) -> list[Any]:
    """Return a cell's media entries as a list. In a video column, a list of image paths is the frames of one video."""
    entries = value if isinstance(value := parse_structured(value) if kind else value, list) else [value]
    entries = [entry for entry in entries if entry is not None and entry != ""]
    if (
        kind == "video"
        and entries
        and all(isinstance(e, str) and e.lower().endswith(_IMAGE_SUFFIXES[:-1]) for e in entries)
    ):
        return [entries]
    return entries


def read_entry(kind: MediaKind, entry: Any, locate: Locate, defaults: dict[str, Any] | None = None) -> MediaRef:
    """Parse one media entry. `defaults` holds row-level options, which the entry's own options override."""
    given = entry if isinstance(entry, dict) else {}
    has_rate = kind == "image" or "nframes" in given
    options = _parse_options({k: v for k, v in (defaults or {}).items() if k != "fps" or not has_rate} | given)
    target = _target(entry)
    if kind == "video" and isinstance(target, list):
        if not target:
            raise InputError("a video's list of frames is empty; give its frames or remove the row")
        sources = [_resolve_source("image", _target(frame), locate) for frame in target]
        local = tuple(source.path if isinstance(source, RemoteFile) else source for source in sources)
        return MediaRef(kind, local, options, tuple(source for source in sources if isinstance(source, RemoteFile)))
    if kind == "image" and kind_by_name(target) == "video":
        raise InputError(f"{target} is a video, and is given as an image; put it in a column named video")
    source = _resolve_source(kind, target, locate)
    if isinstance(source, RemoteFile):
        return MediaRef(kind, source.path, options, (source,))
    if (
        kind == "video"
        and isinstance(source, Path)
        and not kind_by_name(source.name)
        and (frames := _list_frames(source))
    ):
        return MediaRef(kind, frames, options)
    return MediaRef(kind, source, options)


def is_same_medium(first: Any, second: Any) -> bool | None:
    """Return whether two entries give the same medium, or None if one has only content and the other only a name."""
    (content, name), (other_content, other_name) = _content_and_name(first), _content_and_name(second)
    if content is not None and other_content is not None:
        return bool(content == other_content)
    if name and other_name:  # one may have more of the folders
        return any(f"/{a}".endswith(f"/{b}") for a, b in ((name, other_name), (other_name, name)))
    return None


def _content_and_name(entry: Any) -> tuple[Any, str | None]:
    """Return what an entry embeds, and the path or URL that it gives, without its extension."""
    target = _target(entry)
    if not isinstance(target, str) or target.startswith("data:") or _BASE64.match(target):
        return target, None
    name = target.strip().replace("\\", "/").removeprefix("./")
    return None, name.rpartition(".")[0] if kind_by_name(name) else name


def _target(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    found = [entry[key] for key in _SOURCE_KEYS if entry.get(key) not in (None, "", b"")]
    return _target(found[0]) if found else entry.get("frames")


def _resolve_source(kind: MediaKind, target: Any, locate: Locate) -> Path | bytes | RemoteFile:
    if isinstance(target, bytes):
        return target
    if not isinstance(target, str) or not target.strip() or "\0" in target:
        raise InputError(f"a media entry has neither bytes nor a path ({target!r:.40}); give it one or remove the row")
    if target.startswith("data:") or _BASE64.fullmatch(target):
        try:
            return base64.b64decode("".join(target.rpartition("base64,")[2].split()), validate=True)
        except (binascii.Error, ValueError) as error:
            raise InputError("an embedded image or video is broken base64; encode it again") from error
    return locate(kind, target.strip())


def _list_frames(folder: Path) -> tuple[Path, ...]:
    """Return a folder's images in natural order, so that 9 comes before 10."""
    try:
        paths = [path for path in folder.iterdir() if kind_by_name(path.name) == "image" and path.name[0] != "."]
    except OSError:
        return ()
    return tuple(sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)))


def _parse_options(entry: dict[str, Any]) -> MediaOptions:
    for key in entry.keys() - _OPTIONS - _OTHER_KEYS:
        if key in _MISNAMED_SPAN_KEYS:
            raise InputError(
                f"a media entry has the unknown option {key}; to cut a video, give video_start and video_end"
            )
        if close := difflib.get_close_matches(str(key), _OPTIONS, n=1, cutoff=0.85):
            raise InputError(f"a media entry has the unknown option {key}; did you mean {close[0]}?")
    options: dict[str, Any] = {}
    for name in filter(_OPTIONS.__contains__, entry):
        value = entry[name]
        is_number = isinstance(value, int | float) and abs(value) < 2**53
        if not is_number or value < 0 or (value == 0 and name not in ("video_start", "min_pixels", "min_frames")):
            raise InputError(f"a media entry has {name} = {value!r}; give a positive number")
        options[name] = float(value) if name in _FLOAT_OPTIONS else math.ceil(value)
    if "fps" in options and "nframes" in options:
        raise InputError("a video has both fps and nframes; keep one")
    if ("resized_width" in options) != ("resized_height" in options):
        raise InputError("a media entry has only one of resized_width and resized_height; give both")
    return MediaOptions(**options)
