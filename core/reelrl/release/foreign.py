"""Read a RELEASE_FILES.json that reelrl did not write: any list or mapping of paths, sizes and digests."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reelrl.release.apply_fixes import stays_inside

# The usual names of each field, in lower case and without dashes or underscores.
_KEYS = {
    "path": ("path", "relativepath", "relpath", "pathinrepo", "repopath", "rfilename", "filename", "file", "name"),
    "size": ("size", "bytes", "sizebytes", "filesize", "numbytes", "nbytes", "length"),
    "digest": ("sha256", "sha256sum", "lfssha256", "digest", "checksum", "hash", "oid"),
    "repo": ("repo", "repoid", "repository", "sourcerepo"),
    "revision": ("revision", "pinnedrevision", "sourcerevision", "commit", "rev"),
    "type": ("repotype",),
    "source_path": ("sourcepath", "upstreampath"),
}
_SHA256 = re.compile(r"(?:sha-?256[:=])?([0-9a-f]{64})", re.I)
_FILE_NAME = re.compile(r".*/[^/]+|.+\.[A-Za-z]\w{0,11}", re.S)


@dataclass(frozen=True)
class ForeignEntry:
    """A ForeignEntry is what someone else's list says of one file. It has a size, a digest or both."""

    path: str
    size: int | None
    sha256: str | None
    pin: Mapping[str, str] = field(default_factory=dict)  # any of `repo`, `revision`, `type` and `source_path`
    is_elsewhere: bool = False  # whether the entry itself names another repository and a revision


@dataclass
class ForeignListing:
    """A ForeignListing holds the entries by path, and a message for each that can't be used."""

    entries: dict[str, ForeignEntry] = field(default_factory=dict)
    malformed: list[str] = field(default_factory=list)


def read_foreign(content: Any, root: Path) -> ForeignListing:
    """Find the entries at any depth of parsed JSON. `root` tells a file without an extension from a heading."""
    listing = ForeignListing()
    for entry in _entries(content, None, {}, root):
        earlier = listing.entries.get(entry.path, entry)
        pairs = (earlier.size, entry.size), (earlier.sha256, entry.sha256)
        if not stays_inside(entry.path):
            listing.malformed.append(f"{entry.path!r} is not a plain path inside the folder")
        elif any(None not in pair and pair[0] != pair[1] for pair in pairs):
            listing.malformed.append(f"{entry.path} is listed twice, with different sizes or digests")
        else:
            size = earlier.size if entry.size is None else entry.size
            listing.entries[entry.path] = replace(earlier, size=size, sha256=entry.sha256 or earlier.sha256)
    return listing


def _entries(node: Any, key: str | None, pin: dict[str, str], root: Path) -> Iterator[ForeignEntry]:
    """Yield the entries in `node`, which is the value of `key`. `pin` is what the objects around it have given."""
    if isinstance(node, list):
        if node and isinstance(node[0], str) and any(map(_digest, node[1:])):  # a row, such as [path, size, digest]
            size = next((found for found in map(_size, node[1:]) if found is not None), None)
            yield ForeignEntry(_plain(node[0]), size, next(filter(None, map(_digest, node[1:]))), pin)
        else:
            yield from (entry for item in node for entry in _entries(item, None, pin, root))
        return
    if not isinstance(node, dict):
        if key and _is_file(key, root) and (_size(node) is not None or _digest(node)):
            yield ForeignEntry(_plain(key), _size(node), _digest(node), pin)
        return
    fields = {re.sub(r"[-_ ]", "", name.lower()): value for name, value in node.items()}
    for inner in (fields.get(name) for name in ("lfs", "hashes", "digests", "checksums", "digest", "upstream")):
        fields = (
            {name.lower().replace("-", ""): v for name, v in inner.items()} | fields
            if isinstance(inner, dict)
            else fields
        )

    def first(role: str, read: Any) -> Any:
        return next((value for name in _KEYS[role] if (value := read(fields.get(name))) is not None), None)

    own_pin = {role: text for role in ("repo", "revision", "type", "source_path") if (text := first(role, _text))}
    path, size, digest = first("path", _text), first("size", _size), first("digest", _digest)
    path = key if key and (not path or "/" in key) else path
    inside = [entry for name, value in node.items() for entry in _entries(value, name, pin | own_pin, root)]
    is_file = path and (_is_file(path, root) or (digest and size is not None and not inside))
    if is_file and (size is not None or digest):  # whatever it lists besides, such as an archive's members, is in it
        yield ForeignEntry(_plain(path), size, digest, pin | own_pin, {"repo", "revision"} <= own_pin.keys())
    else:
        yield from inside


def _plain(path: str) -> str:
    return re.sub(r"^(\./)+", "", path)


def _is_file(path: str, root: Path) -> bool:
    if not stays_inside(plain := _plain(path)) or len(plain) > 4096:
        return bool(_FILE_NAME.fullmatch(path))
    return os.path.isfile(root / plain) or (bool(_FILE_NAME.fullmatch(plain)) and not os.path.isdir(root / plain))  # noqa: PTH112, PTH113


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _size(value: Any) -> int | None:
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        return int(value)
    return int(value) if type(value) in (int, float) and value >= 0 and value % 1 == 0 else None


def _digest(value: Any) -> str | None:
    found = _SHA256.fullmatch(value.strip()) if isinstance(value, str) else None
    return found[1].lower() if found else None
