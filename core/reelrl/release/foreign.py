"""Read a RELEASE_FILES.json that reelrl did not write: any list or mapping of paths, sizes and digests."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from reelrl.release.apply_fixes import stays_inside
from reelrl.release.extraction import is_tar

# The usual names of each field, in lower case and without dashes or underscores.
_KEYS = {
    "path": ("path", "relativepath", "relpath", "pathinrepo", "repopath", "rfilename", "filename", "file", "name"),
    "size": ("size", "bytes", "sizebytes", "filesize", "numbytes", "nbytes", "length"),
    "digest": ("sha256", "sha256sum", "lfssha256", "digest", "checksum", "hash", "oid", "value"),
    "repo": ("repo", "repoid", "repository", "sourcerepo"),
    "revision": ("revision", "pinnedrevision", "sourcerevision", "commit", "rev"),
    "type": ("repotype",),
    "source_path": ("sourcepath", "upstreampath"),
}
_ALL_KEYS = {key for keys in _KEYS.values() for key in keys}
_SHA256 = re.compile(r"(?:sha-?256[:=])?([0-9a-f]{64})", re.I)
_FILE_NAME = re.compile(r"[^:@]*/[^/:@]+|[^:@]+\.[A-Za-z]\w{0,11}")  # which leaves out URLs and container images
_COMMIT = re.compile(r"[0-9a-f]{7,64}")
_INNER = ("lfs", "hashes", "digests", "checksums", "digest", "checksum", "hash", "upstream")  # objects with more fields
Exists = Callable[[str], bool]  # whether the release has a file at this path


@dataclass(frozen=True)
class ForeignEntry:
    """A ForeignEntry is what someone else's list says of one file. It has a size, a digest or both."""

    path: str
    size: int | None
    sha256: str | None
    pin: Mapping[str, str] = field(default_factory=dict)  # any of `repo`, `revision`, `type` and `source_path`
    is_elsewhere: bool = False  # whether the entry itself names another repository and a commit


@dataclass
class ForeignListing:
    """A ForeignListing holds the entries by path, and a message for each that can't be used."""

    entries: dict[str, ForeignEntry] = field(default_factory=dict)
    malformed: list[str] = field(default_factory=list)


def read_foreign(content: Any, exists: Exists) -> ForeignListing:
    """Find the entries at any depth of parsed JSON. `exists` settles what a name alone leaves open."""
    listing = ForeignListing()
    for entry in _Reader(exists, listing.malformed).entries(content, None, (), {}):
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


@dataclass
class _Reader:
    exists: Exists
    malformed: list[str]

    def entries(
        self, node: Any, key: str | None, folders: tuple[str, ...], pin: dict[str, str]
    ) -> Iterator[ForeignEntry]:
        """Yield the entries in `node`, which is the value of `key`. The objects around it give `folders` and `pin`."""
        if isinstance(node, dict):
            yield from self._object(node, key, folders, pin)
        elif not isinstance(node, list):
            if key and (_size(node) is not None or _digest(node)) and (path := self._file(key, folders)):
                yield ForeignEntry(path, _size(node), _digest(node), pin)
        elif node and isinstance(node[0], str) and (digest := next(filter(None, map(_digest, node[1:])), None)):
            size = next((found for found in map(_size, node[1:]) if found is not None), None)
            if path := self._file(node[0], folders):  # a row, such as [path, size, digest]
                yield ForeignEntry(path, size, digest, pin)
        else:
            for item in node:
                yield from self.entries(item, None, (*folders, key) if key else folders, pin)

    def _object(
        self, node: dict[str, Any], key: str | None, folders: tuple[str, ...], pin: dict[str, str]
    ) -> Iterator[ForeignEntry]:
        own = _fields(node)
        layers = [own, *(_fields(own[name]) for name in _INNER if isinstance(own.get(name), dict))]

        def first(role: str, read: Callable[[Any], Any]) -> Any:
            values = (read(layer[name]) for layer in layers for name in _KEYS[role] if name in layer)
            return next((value for value in values if value is not None), None)

        own_pin = {role: text for role in ("repo", "revision", "type", "source_path") if (text := first(role, _text))}
        name, size, digest = first("path", _text), first("size", _size), first("digest", _digest)
        if any(_normalised(str(layer.get("algorithm", "sha256"))) != "sha256" for layer in layers):
            digest = None
        name = key if key and (not name or "/" in key) else name
        around = (*folders, name) if name else folders
        others = {k: v for k, v in node.items() if isinstance(v, dict | list) or _normalised(k) not in _ALL_KEYS}
        inside = [entry for k, value in others.items() for entry in self.entries(value, k, around, pin | own_pin)]
        is_whole = digest and size is not None and not inside and key not in _INNER
        path = name and (self._file(name, folders) or (is_whole and not re.search("[:@]", name) and _plain(name)))
        if path and inside and not (self.exists(path) or digest):  # a folder, with the total of its files
            path = None
        if path and own.get("sha256") and isinstance(own["sha256"], str) and not digest:
            self.malformed.append(f"{path} has the sha256 {own['sha256'][:80]!r}, which is not 64 hexadecimal digits")
        if path and (size is not None or digest) and ("archive" not in own or self.exists(path)):
            is_elsewhere = "repo" in own_pin and bool(_COMMIT.fullmatch(own_pin.get("revision", "")))
            yield ForeignEntry(path, size, digest, pin | own_pin, is_elsewhere)
        if not (path and is_tar(path)):  # what an archive lists is in it
            yield from inside

    def _file(self, name: str, folders: tuple[str, ...]) -> str | None:
        """Return the file that a name means, perhaps within the objects around it, or None if it is only a heading."""
        for chosen in (each for count in range(4) for each in combinations(folders[-6:], count)):
            if stays_inside(path := _plain(posixpath.join(*chosen, name))) and self.exists(path):
                return path
        return _plain(name) if _FILE_NAME.fullmatch(_plain(name)) and not name.endswith("/") else None


def _fields(node: dict[str, Any]) -> dict[str, Any]:
    return {_normalised(name): value for name, value in node.items()}


def _normalised(key: str) -> str:
    return key.lower().replace("_", "").replace("-", "").replace(" ", "")


def _plain(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./")


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _size(value: Any) -> int | None:
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        return int(value)
    return int(value) if type(value) in (int, float) and value >= 0 and value % 1 == 0 else None


def _digest(value: Any) -> str | None:
    found = _SHA256.fullmatch(value.strip()) if isinstance(value, str) else None
    return found[1].lower() if found else None
