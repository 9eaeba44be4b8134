"""Turn a release into a working tree by copying its files and extracting its archives."""

import os
from pathlib import Path

from reelrl.errors import InputError, ReelError
from reelrl.files import check_space, file_digest, link_or_copy, scratch_folder
from reelrl.output_lock import writing_in
from reelrl.release import apply_fixes
from reelrl.release.archive import extract_archive
from reelrl.release.contents import CHECKPOINT_NOTES
from reelrl.release.extraction import is_tar
from reelrl.release.hashing import MISSING, Expected, compare
from reelrl.release.listing import CARD, CORE, LISTING, MANIFESTS, Listing
from reelrl.release.manifests import read_manifests
from reelrl.release.sums import SIGNATURE
from reelrl.release.unpack_foreign import Unpacked, listed, unpack_foreign
from reelrl.release.verify import FETCHED, HUB_FILE, UNSIGNED, DataCheck, VerificationReport, verify
from reelrl.types import ShowProgress, no_progress

_LINKED_FOLDERS = ("data/", "checkpoints/")
_REMEDY = "run `reelrl release verify` for the list, and fetch those files again"


def unpack(
    release: Path,
    out: Path,
    check_data: DataCheck | None = None,
    show: ShowProgress = no_progress,
    key: Path | None = None,
    limit: int | None = None,
) -> Unpacked:
    """Verify the release, and add the files that `out` lacks. The user's edits are never overwritten.

    `limit` is the most bytes to extract from archives whose members no list gives.
    """
    with writing_in(out):
        report, manifests = verify(release, check_data, show=show, key=key), read_manifests(release)
        if manifests.listing.is_packed:
            written = _unpack_packed(release, out, manifests.listing, report)
            return Unpacked(written, next_steps=[f"python3 {out / 'tools/apply_fixes.py'}"])
        if key:  # files that no list names are left behind, so they need no signature
            left_behind = {*report.unvouched} - manifests.expected.keys()
            report.unvouched = [path for path in report.unvouched if path not in left_behind]
            report.signature_problems = [
                p for p in report.signature_problems if p.removesuffix(UNSIGNED) not in left_behind
            ]
        report.require(release, _REMEDY)
        listed_files = manifests.expected.keys() - report.not_fetched
        if not any(map(is_tar, [*listed_files, *report.unvouched])):
            raise InputError(f"{release} has no {CORE} or other tar archive, so it has nothing to unpack")
        # An earlier unpacking may have written into the release's own folder.
        inside = os.path.relpath(out.resolve(), release.resolve())
        unvouched = [path for path in report.unvouched if not path.startswith(f"{inside}/")]
        lists = [name for name in (*MANIFESTS, SIGNATURE, FETCHED) if (release / name).is_file()]
        unpacked = unpack_foreign(release, sorted({*listed_files, *unvouched, *lists}), out, limit, show)
        unpacked.notes[:0] = listed("No digest vouches for these files:", unvouched)
        return unpacked


def _unpack_packed(release: Path, out: Path, listing: Listing, report: VerificationReport) -> int:
    archives = [archive for archive in listing.archives if archive.path not in report.not_fetched]
    members = {member.path: member for archive in archives for member in archive.members or ()}
    own = {entry.path: entry for entry in listing.files if entry.path not in report.not_fetched}
    # What has been extracted beside the archives is no part of the download. `out` is checked for that below.
    report.missing = [path for path in report.missing if path in own or path not in members]
    report.changed = [path for path in report.changed if path in own or path not in members]
    report.require(release, _REMEDY)

    files = {path: file for path, file in (members | own).items() if path != HUB_FILE or not (out / path).exists()}
    wanted = [Expected(path, file.sha256, file.size) for path, file in files.items() if path != CARD]
    # Where `tar` has extracted the source, the README is the archive's, which verifies too.
    last = [name for name in (CARD, SIGNATURE, *MANIFESTS) if (release / name).is_file()]
    wanted += [Expected(name, file_digest(release / name)) for name in last]
    needed = _missing_files(out, wanted, release)
    check_space(out, sum(member.size for member in members.values()))
    with scratch_folder(out / "unpacking") as staging:
        for archive in archives:
            if any(member.path in needed and member.path not in own for member in archive.members or ()):
                extract_archive(release / archive.path, archive.members or [], staging)
        for path in (path for path in needed if path in own or path not in members):
            (staging / path).unlink(missing_ok=True)
            is_large = path.startswith(_LINKED_FOLDERS) or path.endswith((".tar", ".safetensors"))
            link_or_copy(release / path, staging / path, link=is_large and path not in CHECKPOINT_NOTES)
        if (release / FETCHED).is_file() and not (out / FETCHED).exists():
            link_or_copy(release / FETCHED, out / FETCHED, link=False)
        for path in needed:  # the manifests come last
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).rename(out / path)
    return len(needed)


def _missing_files(out: Path, wanted: list[Expected], release: Path) -> dict[str, None]:
    """Return the paths to write, in order. Changes made by fixes are kept, and any other difference is refused."""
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
    """Return the files that a release with a new fix may overwrite, with their digests at the last unpack."""
    if not (out / LISTING).is_file():
        return {}
    old, new = (
        {entry.path: entry.sha256 for entry in Listing.read(folder / LISTING).files} for folder in (out, release)
    )
    if old.get(CORE) != new[CORE]:
        return {}
    manifests = {name: apply_fixes.digest(out / name) for name in (*MANIFESTS, SIGNATURE)}
    return manifests | {path: digest for path, digest in old.items() if path.startswith(("fixes/", "tools/", CARD))}


def _fixed_versions(out: Path, release: Path) -> dict[str, set[str | None]]:
    """Return the digests that each path may have as a result of the fixes applied in `out`."""
    versions: dict[str, set[str | None]] = {}
    if included := {entry["id"] for entry in apply_fixes.read_record(out)}:
        for fix in apply_fixes.read_series(release / "fixes"):
            for change in fix.changes if fix.id in included else ():
                versions.setdefault(change.path, set()).add(change.after.sha256)
    return versions
