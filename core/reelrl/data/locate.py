"""Resolve a row's media path to a local file, even if it is a path on the author's machine."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from reelrl.data.entries import kind_by_name
from reelrl.errors import InputError
from reelrl.files import joint_digest
from reelrl.masking import mask_url
from reelrl.types import MediaKind, RemoteFile

_URL = re.compile(r"(?!file:)[a-z][a-z0-9+]+://", re.I)
_ABSOLUTE = re.compile(r"/|~|[A-Za-z]:/|\$")


def _normalize(written: str) -> str:
    text = unquote(written[7:]) if written.startswith("file://") else written
    return posixpath.normpath(unicodedata.normalize("NFC", text.replace("\\", "/")))


class KnownFiles:
    """KnownFiles indexes relative paths, such as a manifest's, for lookup by their trailing components."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._by_suffix: dict[str, dict[str, list[str]]] = {}  # by name

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for path in sorted(self._paths):
            by_name[_normalize(path).rpartition("/")[2]].append(path)
        return by_name

    @cached_property
    def _folders(self) -> set[str]:
        folders = {path.rpartition("/")[0] for path in self._paths}
        return {name for folder in folders for name in _normalize(folder).split("/")[1:]}

    def _with_suffix(self, suffix: str) -> list[str]:
        """Return the paths with this suffix. Only file names that occur more than once get a cached suffix index."""
        if (name := suffix.rpartition("/")[2]) not in self._by_suffix:
            by_suffix: dict[str, list[str]] = {}
            for path in self._by_name.get(name, ()):
                for path_suffix in _suffixes(_normalize(path)):
                    by_suffix.setdefault(path_suffix, []).append(path)
            if len(by_suffix.get(name, ())) < 2:
                return by_suffix.get(suffix, [])
            self._by_suffix[name] = by_suffix
        return self._by_suffix[name].get(suffix, [])

    def match(self, written: str) -> str | None:
        """Return the known path that shares the longest suffix with `written`, or None. A tie raises InputError."""
        if written in self._paths:
            return written
        suffixes = _suffixes(_normalize(written))
        for longer, suffix in zip(["", *suffixes], suffixes, strict=False):
            if not (found := self._with_suffix(suffix)):
                continue
            if whole := [path for path in found if _normalize(path) == suffix]:
                return whole[0]
            if longer.partition("/")[0] in self._folders:  # b/1.mp4 is not a/1.mp4, if there is a folder b as well
                return None
            if len(found) > 1:
                raise InputError(f"{written} could be {found[0]} or {found[1]}; write more of its path in the row")
            return found[0]
        return None


def _suffixes(path: str) -> list[str]:
    """Return the suffixes of a path in whole components, longest first."""
    parts = [part for part in path.split("/") if part not in ("", "..")]
    return ["/".join(parts[i:]) for i in range(len(parts))]


class Locator:
    """A Locator resolves media paths and URLs against a root folder and the videos in a manifest."""

    def __init__(self, root: Path, videos: Iterable[str] = (), allow_urls: bool = False) -> None:
        self.root, self._videos, self._allow_urls = root, KnownFiles(videos), allow_urls
        self._guesses: dict[str, str] = {}  # local file -> the first path that resolved to it

    def __call__(self, kind: MediaKind, written: str) -> Path | RemoteFile:
        """Return the file for a path or URL. If none is found, return the path joined to the root."""
        if kind == "video" and (listed := self._videos.match(written)):
            return self.root / listed if listed == written else self._record_guess(written, self.root / listed)
        if _URL.match(written):
            return self._remote_file(written)
        path, normalized = self.root / written.removeprefix("file://"), _normalize(written)
        if kind == "video" and not path.suffix and not _exists(path) and _exists(mp4 := Path(f"{path}.mp4")):
            return mp4
        is_absolute = _ABSOLUTE.match(normalized)
        if (not is_absolute and written.isascii() and "\\" not in written and "%" not in written) or _exists(path):
            return path
        names = [os.path.expanduser(normalized), *(_suffixes(normalized) if is_absolute else ())]  # noqa: PTH111
        candidates = (self.root / unicodedata.normalize(form, name) for name in names for form in ("NFC", "NFD"))
        return self._record_guess(written, found) if (found := next(filter(_exists, candidates), None)) else path

    def _record_guess(self, written: str, found: Path) -> Path:
        """Record a match by suffix, and refuse it if, say, cats/1.png and dogs/1.png both resolve to one file."""
        earlier = self._guesses.setdefault(str(found), written)
        folders = {tuple(_normalize(name).split("/")[-2:-1]) for name in (earlier, written)} - {()}
        if len(folders) > 1:
            raise InputError(
                f"{written} and {earlier} would both be {found}; copy their folders there, or set data.media_root"
            )
        return found

    def _remote_file(self, url: str) -> RemoteFile:
        """Choose the URL's place in the cache. Nothing is downloaded until the row is used."""
        if not url.lower().startswith("http"):
            raise InputError(f"{mask_url(url)} is not a file or an HTTP address; download it, and give its path")
        if not self._allow_urls:
            raise InputError(
                f"{mask_url(url)} is a URL, which is not fetched; set data.allow_urls=true, or give a file's path"
            )
        name = Path(re.split(r"[?#]", url)[0])
        return RemoteFile(
            url, cache_folder() / (joint_digest([url])[:32] + (name.suffix if kind_by_name(name.name) else ""))
        )


def cache_folder() -> Path:
    """Return the folder for downloaded media and data sets."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "reelrl")


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  # pathlib raises on a name that is too long
