"""Turn a release that reelrl did not pack into a working tree, and say what to do next. None of its code is run."""

import filecmp
import os
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.filesize import decimal

from reelrl.errors import ReelError, count
from reelrl.files import link_or_copy, scratch_folder
from reelrl.release.extraction import Extractor, default_limit, is_tar
from reelrl.release.listing import CARD
from reelrl.types import ShowProgress

LINKED_BYTES = 1 << 20  # a larger file is linked and not copied
MOST_LISTED = 20
_FIX_SCRIPT = re.compile(r"(^|/)(\w*(apply|install)\w*(fix|patch)\w*|\w*fix(es)?|fix(es)?/apply\w*)\.(py|sh)$", re.I)


@dataclass
class Unpacked:
    """Unpacked says how many files were written, what the user should know, and the steps that come next."""

    written: int
    notes: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)


def unpack_foreign(release: Path, files: Sequence[str], out: Path, limit: int | None, show: ShowProgress) -> Unpacked:
    """Put the release's files in `out`, and extract every tar among them there. What `out` has already is kept."""
    archives = sorted(filter(is_tar, files), key=lambda path: (path.count("/"), path))
    limit = limit or default_limit(sum((release / path).stat().st_size for path in archives))
    with scratch_folder(out / "unpacking") as staging:
        extractor = Extractor(staging, limit, "if you expect that, raise it with --max-gb", show)
        for path in archives:
            if not (staging / path).exists():  # else an earlier unpacking in place took it out of another archive
                extractor.extract(release / path)
        extractor.finish()
        extracted = dict.fromkeys(_leaves(staging))
        sources = {path: staging / path for path in extracted} | {path: release / path for path in files}
        _check_places(sources, out)
        absent = [path for path in sources if not os.path.lexists(out / path)]
        kept = [path for path in sources.keys() - absent if not _is_same(sources[path], out / path)]
        kept += [path for path in files if path in extracted and not _is_same(staging / path, release / path)]
        loose = set(files)
        for path in absent:
            if path in loose:  # under another name first, so that a kill leaves no half of it
                link_or_copy(
                    release / path, source := staging / ".copy", (release / path).stat().st_size > LINKED_BYTES
                )
            else:
                source = staging / path
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            source.rename(out / path)
    size = f"{decimal(extractor.written)}, within the limit of {decimal(limit)}"
    notes = [f"{count(len(archives), 'archive')} unpacked to {size}."]
    notes += listed("Skipped, as links to absolute paths or as special files:", extractor.skipped)
    notes += listed("Replaced by a later archive's version:", extractor.replaced)
    notes += listed("Kept as they were, although the release has another version:", sorted(set(kept)))
    return Unpacked(len(absent), notes, list(_next_steps(out, files, list(extracted))))


def listed(heading: str, paths: Sequence[str]) -> list[str]:
    """Return the heading and the first few paths as lines, or no lines for no paths."""
    more = [f"  and {len(paths) - MOST_LISTED:,} more"] * (len(paths) > MOST_LISTED)
    return [heading, *(f"  {path}" for path in paths[:MOST_LISTED]), *more] if paths else []


def _leaves(root: Path, folder: str = "") -> Iterator[str]:
    """Yield the files, links and empty folders under a folder."""
    with os.scandir(root / folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        path = posixpath.join(folder, entry.name)
        yield from _leaves(root, path) if entry.is_dir(follow_symlinks=False) else [path]
    if folder and not entries:
        yield folder


def _check_places(sources: dict[str, Path], out: Path) -> None:
    """Refuse to write where a file or a link stands in a folder's place, in `out` or among the sources themselves."""
    inside = out.resolve()
    for folder in sorted({str(parent) for path in sources for parent in Path(path).parents}):
        is_blocked = os.path.lexists(out / folder) and not (out / folder).is_dir()
        if is_blocked or (folder in sources and (sources[folder].is_symlink() or not sources[folder].is_dir())):
            raise ReelError(f"nothing was written: {out / folder} has to be a folder, and is not; choose another --out")
        if not (out / folder).resolve().is_relative_to(inside):
            raise ReelError(f"nothing was written: {out / folder} is a link that leaves {out}; remove the link")


def _is_same(source: Path, target: Path) -> bool:
    if source.is_symlink() and target.is_symlink() and source.readlink() == target.readlink():
        return True
    if source.is_file() and target.is_file():
        return source.samefile(target) or filecmp.cmp(source, target, shallow=False)
    return source.is_dir() and target.is_dir()


def _next_steps(out: Path, files: Sequence[str], extracted: Sequence[str]) -> Iterator[str]:
    """Name the release's fix script, data and commands. Its loose files are looked at before its archives' members."""

    def at(path: str) -> str:
        return shlex.quote(str(out / path))

    shallow = [path for path in extracted if path.count("/") <= 2 and "site-packages" not in path]
    if scripts := [*filter(_FIX_SCRIPT.search, files)] or [*filter(_FIX_SCRIPT.search, shallow)]:
        read = f"Read {at(CARD)}, and then the" if CARD in files else "Read the"
        yield f"{read} release's own fix script before you run it:"
        yield from (f"  {'python3' if path.endswith('.py') else 'bash'} {at(path)}" for path in scripts[:3])
    tables = [path for path in (*files, *shallow) if path.endswith(".parquet")]
    folders = sorted({posixpath.dirname(path) for path in tables})
    yield from listed(
        "Check its data folders, and give them as data.train:", [f"reelrl data check {at(f)}" for f in folders]
    )
    weights = sorted({posixpath.dirname(path) for path in (*files, *shallow) if path.endswith(".safetensors")})
    yield from listed("Its models are:", [f"model.path={at(folder)}" for folder in weights])
    commands = _verl_scripts(out, files) or _verl_scripts(out, shallow)
    yield from listed("Convert its launch commands:", [f"reelrl from-verl {at(path)}" for path in commands])


def _verl_scripts(out: Path, paths: Sequence[str]) -> list[str]:
    scripts = [path for path in paths if path.endswith(".sh") and (out / path).is_file()]
    in_commands = [path for path in scripts if path.startswith("commands/") and not _FIX_SCRIPT.search(path)]
    return sorted({*in_commands, *(path for path in scripts if b"verl.trainer." in (out / path).read_bytes())})
