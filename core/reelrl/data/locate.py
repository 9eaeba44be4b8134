"""Find here the file that a row names, perhaps by a path on its author's machine."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from reelrl.errors import InputError
from reelrl.types import MediaKind

_URL = re.compile(r"(?!file:)[a-z][a-z0-9+]+://", re.I)
_ABSOLUTE = re.compile(r"/|~|[A-Za-z]:/|\$")


def _portable(written: str) -> str:
    text = unquote(written[7:]) if written.startswith("file://") else written
    return posixpath.normpath(unicodedata.normalize("NFC", text.replace("\\", "/")))


class KnownFiles:
    """Relative paths, such as a manifest's, to be found by the ends of other paths."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._by_end: dict[str, dict[str, list[str]]] = {}  # by name

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for path in sorted(self._paths):
            by_name[_portable(path).rpartition("/")[2]].append(path)
        return by_name

    @cached_property
    def _folders(self) -> set[str]:
        folders = {path.rpartition("/")[0] for path in self._paths}
        return {name for folder in folders for name in _portable(folder).split("/")[1:]}

    def _ending_in(self, end: str) -> list[str]:
        """Most names are unique, so longer ends are listed only for those that are not."""
        if (name := end.rpartition("/")[2]) not in self._by_end:
            by_end: dict[str, list[str]] = {}
            for path in self._by_name.get(name, ()):
                for its_end in _ends(_portable(path)):
                    by_end.setdefault(its_end, []).append(path)
            if len(by_end.get(name, ())) < 2:
                return by_end.get(end, [])
            self._by_end[name] = by_end
        return self._by_end[name].get(end, [])

    def match(self, written: str) -> str | None:
        """The one that shares the longest end with this path."""
        if written in self._paths:
            return written
        ends = _ends(_portable(written))
        for longer, end in zip(["", *ends], ends, strict=False):
            if not (found := self._ending_in(end)):
                continue
            if whole := [path for path in found if _portable(path) == end]:
                return whole[0]
            if longer.partition("/")[0] in self._folders:  # b/1.mp4 is not a/1.mp4, if there is a folder b as well
                return None
            if len(found) > 1:
                raise InputError(f"{written} could be {found[0]} or {found[1]}; write more of its path in the row")
            return found[0]
        return None


def _ends(path: str) -> list[str]:
    """Longest first."""
    parts = [part for part in path.split("/") if part not in ("", "..")]
    return ["/".join(parts[i:]) for i in range(len(parts))]


class Locator:
    def __init__(self, root: Path, videos: Iterable[str] = (), allow_urls: bool = False) -> None:
        self.root, self._videos, self._allow_urls = root, KnownFiles(videos), allow_urls
        self._guesses: dict[str, str] = {}  # from a file here to the first path that was taken for it

    def __call__(self, kind: MediaKind, written: str) -> Path:
        """The path as written, from the root, if nothing is found."""
        if kind == "video" and (listed := self._videos.match(written)):
            return self.root / listed if listed == written else self._guessed(written, self.root / listed)
        if _URL.match(written):
            return self._download(written)
        path, portable = self.root / written.removeprefix("file://"), _portable(written)
        if kind == "video" and not path.suffix and not _exists(path) and _exists(film := Path(f"{path}.mp4")):
            return film
        is_absolute = _ABSOLUTE.match(portable)
        if (not is_absolute and written.isascii() and "\\" not in written and "%" not in written) or _exists(path):
            return path
        names = [os.path.expanduser(portable), *(_ends(portable) if is_absolute else ())]  # noqa: PTH111
        candidates = (self.root / unicodedata.normalize(form, name) for name in names for form in ("NFC", "NFD"))
        return self._guessed(written, found) if (found := next(filter(_exists, candidates), None)) else path

    def _guessed(self, written: str, found: Path) -> Path:
        """cats/1.png and dogs/1.png can't both be the 1.png here."""
        earlier = self._guesses.setdefault(str(found), written)
        folders = {tuple(_portable(name).split("/")[-2:-1]) for name in (earlier, written)} - {()}
        if len(folders) > 1:
            raise InputError(
                f"{written} and {earlier} would both be {found}; copy their folders there, or set data.media_root"
            )
        return found

    def _download(self, url: str) -> Path:
        if not url.lower().startswith("http"):
            raise InputError(f"{url} is not a file or an HTTP address; download it, and give its path")
        if not self._allow_urls:
            raise InputError(f"{url} is a URL, which is not fetched; set data.allow_urls=true, or give a file's path")
        from reelrl.data.download import download

        return download(url)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  # pathlib raises on a name that is too long
