"""Turn a release into a working tree: its own files, with its archives extracted among them."""

import os
import shutil
from pathlib import Path

from reelrl.errors import InputError, ReelError
from reelrl.files import check_space, file_digest, scratch_folder
from reelrl.release import apply_fixes
from reelrl.release.archive import extract_archive
from reelrl.release.hashing import MISSING, Expected, compare
from reelrl.release.listing import CORE, LISTING, MANIFESTS, Listing
from reelrl.release.verify import FETCHED, MeaningCheck, verify
from reelrl.types import ShowProgress, no_progress

_BULK = ("data/", "checkpoints/")


def unpack(
    release: Path, out: Path, check_meaning: MeaningCheck | None = None, show: ShowProgress = no_progress
) -> int:
    """Add what `out` lacks, and overwrite none of the user's work. Returns the number of files written."""
    report = verify(release, check_meaning, show=show)
    listing = Listing.read(release / LISTING) if (release / LISTING).is_file() else None
    if not listing or not listing.is_packed:
        report.require(release, "finish its download")
        raise InputError(f"{release} lists no {CORE}, so it has nothing to unpack; give a packed release")
    archives = [archive for archive in listing.archives if archive.path not in report.not_fetched]
    members = {member.path: member for archive in archives for member in archive.members or ()}
    own = {entry.path: entry for entry in listing.files if entry.path not in report.not_fetched}
    # What has been extracted beside the archives is no part of the download. `out` is checked for that below.
    report.missing = [path for path in report.missing if path in own or path not in members]
    report.changed = [path for path in report.changed if path in own or path not in members]
    report.require(release, "run `reelrl release verify` for the list, and fetch those files again")

    wanted = [Expected(file.path, file.sha256, file.size) for file in (members | own).values()]
    wanted += [Expected(name, file_digest(release / name)) for name in MANIFESTS]
    needed = _lacking(out, wanted, release)
    check_space(out, sum(member.size for member in members.values()))
    with scratch_folder(out / "unpacking") as staging:
        for archive in archives:
            if any(member.path in needed for member in archive.members or ()):
                extract_archive(release / archive.path, archive.members or [], staging)
        for path in (path for path in needed if path not in members):
            _bring(release / path, staging / path, path.startswith(_BULK) or path.endswith(".tar"))
        if (release / FETCHED).is_file() and not (out / FETCHED).exists():
            _bring(release / FETCHED, out / FETCHED, bulky=False)
        for path in needed:  # the manifests come last
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).rename(out / path)
    return len(needed)


def _lacking(out: Path, wanted: list[Expected], release: Path) -> dict[str, None]:
    """The paths to add, in order. What a fix has changed or removed stays so; any other difference is refused."""
    fixed, outdated = _fixed_versions(out, release), _replaceable(out, release)
    problems, inside = compare(out, wanted), out.resolve()
    needed: dict[str, None] = {}
    for path in (file.path for file in wanted if file.path in problems):
        if (path in fixed and apply_fixes.digest(out / path) in fixed[path]) or (path == apply_fixes.RECORD and fixed):
            continue
        blocked = any(folder.exists() and not folder.is_dir() for folder in (out / path).parents)
        is_outdated = path in outdated and apply_fixes.digest(out / path) == outdated[path]
        if blocked or (problems[path] != MISSING and not is_outdated):
            raise ReelError(
                f"nothing was written: {out / path} is not the release's version; move it away, or to keep it and take "
                f"only new fixes, run: python3 {release}/tools/apply_fixes.py --root {out} --fixes {release}/fixes"
            )
        if not (out / path).resolve().is_relative_to(inside):
            raise ReelError(f"nothing was written: {out / path} lies behind a link that leaves {out}; remove the link")
        needed[path] = None
    return needed


def _replaceable(out: Path, release: Path) -> dict[str, str | None]:
    """What a new fix changes in a release, with the digests that it had when it was last unpacked in `out`."""
    if not (out / LISTING).is_file():
        return {}
    old, new = (
        {entry.path: entry.sha256 for entry in Listing.read(folder / LISTING).files} for folder in (out, release)
    )
    if old.get(CORE) != new[CORE]:
        return {}
    manifests = {name: apply_fixes.digest(out / name) for name in MANIFESTS}
    return manifests | {path: digest for path, digest in old.items() if path.startswith(("fixes/", "tools/"))}


def _fixed_versions(out: Path, release: Path) -> dict[str, set[str | None]]:
    versions: dict[str, set[str | None]] = {}
    if included := {entry["id"] for entry in apply_fixes.read_record(out)}:
        for fix in apply_fixes.read_series(release / "fixes"):
            for change in fix.changes if fix.id in included else ():
                versions.setdefault(change.path, set()).add(change.after.sha256)
    return versions


def _bring(source: Path, target: Path, bulky: bool) -> None:
    """Data and weights are linked, so that they take no more space. What a user may edit is copied."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not bulky:
        shutil.copy(source, target)
        target.chmod(target.stat().st_mode | 0o200)
        return
    try:
        os.link(source.resolve(), target)
    except OSError:  # another file system
        target.symlink_to(source.resolve())
