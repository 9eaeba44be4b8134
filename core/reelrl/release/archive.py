"""Write reproducible tar archives, and extract only the files that the manifest lists for one."""

import hashlib
import tarfile
from collections.abc import Mapping
from pathlib import Path

from reelrl.errors import ReelError, brief
from reelrl.files import file_digest, is_executable
from reelrl.release.listing import ListedFile, ReleaseEntry

MODIFIED = 946_684_800  # 2000-01-01: wheels and zip files refuse times before 1980
BLOCK = 1 << 20


def write_archive(root: Path, name: str, files: Mapping[str, Path]) -> ReleaseEntry:
    """Write `files` to the archive `root / name` with fixed metadata, and return its manifest entry."""
    members = []
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.TarFile(root / name, "w", format=tarfile.PAX_FORMAT, copybufsize=BLOCK) as archive:
        for path, source in sorted(files.items()):
            info = tarfile.TarInfo(path)
            info.size, info.mtime, info.mode = (
                source.stat().st_size,
                MODIFIED,
                0o755 if is_executable(source) else 0o644,
            )
            with source.open("rb") as content:
                archive.addfile(info, content)
            members.append(ListedFile(path=path, size=info.size, sha256=file_digest(source)))
    return ReleaseEntry(path=name, size=(root / name).stat().st_size, sha256=file_digest(root / name), members=members)


def extract_archive(path: Path, members: list[ListedFile], out: Path) -> None:
    """Extract the archive into a new folder, checking each file against its entry in `members`.

    tarfile's own extraction is not used, because its filters allow links, duplicates and any size.
    """
    waiting = {member.path: member for member in members}
    try:
        with tarfile.open(path, "r|*") as archive:
            for info in archive:
                if info.isdir() and not info.size:  # folders are created with the files in them
                    continue
                _extract(archive, info, waiting.pop(info.name.removeprefix("./"), None), out)
        if waiting:
            raise ValueError(f"it lacks {min(waiting)}")
    except (tarfile.TarError, ValueError, EOFError) as error:
        raise ReelError(f"{path} is refused: {brief(error)}; ask its author to pack it again") from error


def _extract(archive: tarfile.TarFile, info: tarfile.TarInfo, member: ListedFile | None, out: Path) -> None:
    if member is None:
        raise ValueError(f"it holds {info.name!r} twice, or without the manifest listing it")
    if not info.isreg() or info.issparse():
        raise ValueError(f"{info.name} is a link or a special file")
    if info.size != member.size:
        raise ValueError(f"{info.name} has {info.size:,} bytes, and the manifest declares {member.size:,}")
    target, content, digest = out / member.path, archive.extractfile(info), hashlib.sha256()
    assert content is not None
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch(0o777 if info.mode & 0o100 else 0o666, exist_ok=False)
    with target.open("wb") as file:
        while block := content.read(BLOCK):
            digest.update(block)
            file.write(block)
    if digest.hexdigest() != member.sha256:
        raise ValueError(f"{info.name} differs from its digest in the manifest")
