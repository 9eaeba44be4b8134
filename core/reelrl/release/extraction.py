"""Extract tar and zip archives that come without a list of their members, into a new folder and nowhere else."""

import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.filesize import decimal

from reelrl.errors import ReelError, brief
from reelrl.files import check_space
from reelrl.types import ShowProgress, no_progress

TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst")
GROWTH, LEAST_LIMIT = 20, 10**9  # by default, archives may unpack to this many times their size, or to this size
MEMBER_BYTES = 4096  # what even an empty member takes on disk
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError)


def is_tar(path: str) -> bool:
    return path.lower().endswith(TARS)


def default_limit(archive_bytes: int) -> int:
    """Return the most bytes that archives of this size may unpack to."""
    return max(LEAST_LIMIT, GROWTH * archive_bytes)


class Extractor:
    """An Extractor unpacks archives into one folder, in which a later member replaces an earlier one, as with `tar`.

    Symbolic links are made only by `finish`, so that no member is ever written through one. Older versions of the
    standard library's filter could be led astray that way.
    """

    def __init__(self, out: Path, limit: int, remedy: str, show: ShowProgress = no_progress) -> None:
        """Take the most bytes to write, and what to advise if the archives hold more."""
        self._out, self._limit, self._remedy, self._show = out.resolve(), limit, remedy, show
        self._links: dict[str, tuple[str, Path]] = {}  # each link's target, and its archive
        self.written, self.skipped, self.replaced = 0, list[str](), list[str]()

    def extract(self, path: Path) -> None:
        """Read the archive once, from start to end."""
        check_space(self._out, path.stat().st_size)
        with _refusing(path):
            self._extract_tar(path) if is_tar(path.name) else self._extract_zip(path)

    def finish(self) -> None:
        """Make the symbolic links, and refuse any that leads out of the folder, alone or through others."""
        for name, (target, archive) in self._links.items():
            with _refusing(archive):
                if any(str(folder) in self._links for folder in Path(name).parents) or (self._out / name).is_dir():
                    raise ValueError(f"{name!r} is a link, and lies in another link or has members in it")
                (self._out / name).parent.mkdir(parents=True, exist_ok=True)
                (self._out / name).symlink_to(target)
        for name, (target, archive) in self._links.items():
            with _refusing(archive):
                if not Path(os.path.realpath(self._out / name)).is_relative_to(self._out):
                    raise ValueError(f"{name!r} links to {target!r}, which leaves the folder")

    def _extract_tar(self, path: Path) -> None:
        task, total = f"{path.name} MB", path.stat().st_size // 10**6
        if path.suffix == ".zst" and "zst" not in tarfile.TarFile.OPEN_METH:
            raise ReelError(f"{path} needs Python 3.14 to be read; use that, or decompress it with `unzstd`")
        with path.open("rb") as file, tarfile.open(fileobj=file, errorlevel=1) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                self._tar_member(path, archive, member)
                self._show(task, file.tell() // 10**6, total)
            while archive.fileobj.read(1 << 20):  # a compressor checks its sum at the end
                pass
        self._show(task, total, total)

    def _tar_member(self, path: Path, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if (name := self._admit(member.name, member.size)) == ".":
            return
        if (member.issym() or member.islnk()) and member.linkname.startswith("/"):
            self.skipped.append(f"{name} -> {member.linkname}")
            return
        if member.isdev():
            self.skipped.append(f"{name} (a device or a pipe)")
            return
        target = self._out / name
        if member.islnk() and _inside(member.linkname) == name:  # `tar` was given the file twice
            return
        self._links.pop(name, None)
        if target.is_file():
            self.replaced.append(f"{name}, by {path.name}")
            target.unlink()
        if member.issym():
            self._links[name] = member.linkname, path
        elif not member.islnk():
            archive.extract(member.replace(name=name, deep=False), self._out, filter="data")
        elif (source := _inside(member.linkname)) in self._links:
            self._links[name] = self._links[source]
        elif source and (self._out / source).is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.hardlink_to(self._out / source)
        else:
            raise ValueError(f"{name!r} links to {member.linkname!r}, which is not a file that it holds")

    def _extract_zip(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            for done, member in enumerate(members := archive.infolist(), 1):
                member.filename = member.filename.replace("\\", "/")  # as some programs on Windows write them
                self._admit(member.filename, member.file_size)
                archive.extract(member, self._out)
                self._show(path.name, done, len(members))

    def _admit(self, name: str, size: int) -> str:
        """Return the member's plain name, or raise if it leaves the folder or exceeds the limit."""
        if (plain := _inside(name)) is None:
            raise ValueError(f"its member {name!r} leaves the folder")
        self.written += max(size, MEMBER_BYTES)
        if self.written > self._limit:
            raise ReelError(
                f"at {name}, the archives unpack to over the limit of {decimal(self._limit)}; {self._remedy}"
            )
        return plain


def _inside(name: str) -> str | None:
    """Return a member's path without `./`, or None if it is absolute or has `..` in it."""
    return None if name.startswith("/") or ".." in name.split("/") else posixpath.normpath(name)


@contextmanager
def _refusing(archive: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGED, OSError) as error:
        is_clash = isinstance(error, FileExistsError | NotADirectoryError | IsADirectoryError)
        if isinstance(error, OSError) and error.errno and not is_clash:  # such as a full disk
            raise
        raise ReelError(f"{archive} is refused: {brief(error)}; ask its author to pack it again") from error
