"""Check a folder against its manifests: file contents, unlisted files, unpacked source, and consistency."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelrl.errors import InputError, ReelError
from reelrl.files import read_json
from reelrl.release import apply_fixes
from reelrl.release.hashing import MISSING, Expected, compare
from reelrl.release.listing import CARD, CORE, LISTING, MANIFESTS, Listing
from reelrl.release.sums import SUMS, parse_sums
from reelrl.release.tensors import index_problems
from reelrl.types import ShowProgress, no_progress

FETCHED = ".fetch/record.json"
_SIGNATURES = (".sig", ".asc", ".minisig", ".sigstore", ".sigstore.json", ".gpg", ".sign")
_USERS_FOLDERS = ("data/local", "runs")

# A DataCheck takes the root, the digest of each file in the release, and the paths that can't be read. It yields a
# (path, problem) pair for each inconsistency. A path that is not in the release is reported as missing.
DataCheck = Callable[[Path, Mapping[str, str], set[str]], Iterable[tuple[str, str]]]


@dataclass
class VerificationReport:
    """A VerificationReport lists the problems that `verify` found. Its fields are the keys that --json prints."""

    changed: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    malformed: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)  # for changed and missing paths
    not_fetched: list[str] = field(default_factory=list)  # pinned upstream, or left out by `fetch --skip`
    checked: int = 0
    quick: bool = False

    @property
    def ok(self) -> bool:
        return not (self.changed or self.missing or self.extra or self.malformed)

    def lines(self) -> list[str]:
        """Return one line of text for each problem."""
        return [
            *(f"changed: {path} {self.reasons[path]}" for path in self.changed),
            *(f"missing: {path} {self.reasons[path]}" for path in self.missing),
            *(f"extra: {path} is not listed" for path in self.extra),
            *(f"malformed: {line}" for line in self.malformed),
        ]

    def remedy(self) -> str:
        """Return advice for the kinds of problem that were found."""
        if any(path.startswith("fixes/") for path in self.extra):
            return "if you have added a fix, run `reelrl release refresh`; otherwise fetch the release again"
        advice = {
            "restore the changed and missing files by fetching or unpacking them again": self.changed or self.missing,
            "move the extra files out": self.extra,
            "if a new download is malformed too, tell its author": self.malformed,
        }
        return "; ".join(text for text, paths in advice.items() if paths)

    def require(self, root: Path, remedy: str) -> None:
        """Raise a ReelError that quotes the first problem, if there is one."""
        if lines := self.lines():
            more = f", and {len(lines) - 1} more" if len(lines) > 1 else ""
            raise ReelError(f"{root} does not verify ({lines[0]}{more}); {remedy}")


def verify(
    root: Path,
    check_data: DataCheck | None = None,
    quick: bool = False,
    show: ShowProgress = no_progress,
    still_hash: Callable[[Expected], bool] = lambda _: False,
) -> VerificationReport:
    """Verify the folder, and return a report. `quick` compares sizes, and hashes only what `still_hash` selects."""
    report = VerificationReport(quick=quick)
    expected, listing = _read_manifests(root, report)
    # Pinned and skipped files may be absent, but must match if they are present.
    optional = {entry.path for entry in listing.pinned} | _skipped_paths(root)
    expected |= {entry.path: Expected(entry.path, entry.sha256, entry.size) for entry in listing.pinned}
    known = {path: file.sha256 for path, file in expected.items()}
    source_unpacked = False
    for archive in listing.archives:
        members = [member for member in archive.members or () if member.path != CARD]
        known |= {member.path: member.sha256 for member in members}
        if any(os.path.lexists(root / member.path) for member in members):
            expected |= {member.path: Expected(member.path, member.sha256, member.size) for member in members}
            source_unpacked |= archive.path == CORE
    if listing.is_packed:
        _expect_fixes(root, expected, report)

    problems = compare(root, list(expected.values()), quick, show)
    if quick:
        problems |= compare(
            root, [file for file in expected.values() if file.path not in problems and still_hash(file)]
        )
    for path, problem in problems.items():
        if problem == MISSING and path in optional:
            report.not_fetched.append(path)
        else:
            (report.missing if problem.startswith(MISSING) else report.changed).append(path)
            report.reasons[path] = problem
    report.checked = len(expected) - len(report.not_fetched)
    # Once the source is unpacked, users may add their own files anywhere except in the payload folders.
    folders = listing.payload if listing.payload is not None and (source_unpacked or not listing.is_packed) else [""]
    report.extra = sorted(path for folder in folders for path in _walk(root, folder) if path not in expected)

    unreadable = problems.keys() | (known.keys() - expected.keys())
    report.malformed += index_problems(root, known, unreadable)
    if listing.payload and not any(path.startswith("fixes/") for path in unreadable):
        report.malformed += fix_problems(root)
    for path, problem in check_data(root, known, unreadable) if check_data else ():
        if path in known:
            report.malformed.append(f"{path}: {problem}")
        elif path not in report.reasons:
            report.missing.append(path)
            report.reasons[path] = problem
    return report


def fix_problems(root: Path) -> list[str]:
    """Return an error if the series can't be read, or one for each of its files that has the wrong digest."""
    if not (root / "fixes" / apply_fixes.SERIES).exists():
        return []
    try:
        changes = [change for fix in apply_fixes.read_series(root / "fixes") for change in fix.changes]
    except apply_fixes.Refused as error:
        return [str(error).partition("; ")[0]]
    versions = [version for change in changes for version in (change.before, change.after)]
    damaged = [v.copy for v in versions if v.copy and apply_fixes.digest(v.copy) != v.sha256]
    return [f"{path.relative_to(root)}: it is not the version that its fix.json gives" for path in damaged]


def _read_manifests(root: Path, report: VerificationReport) -> tuple[dict[str, Expected], Listing]:
    """Return the expected files and the listing, and report where the two manifests disagree."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder; give the folder that holds {SUMS}")
    if not any((root / name).is_file() for name in MANIFESTS):
        raise InputError(f"{root} has no {SUMS}; give a release's folder, or finish its download")
    listing = None
    if (root / LISTING).is_file():
        try:
            listing = Listing.read(root / LISTING)
        except InputError as error:
            report.malformed.append(str(error).removeprefix(f"{root}/"))
    listed = (
        {entry.path: Expected(entry.path, entry.sha256, entry.size) for entry in listing.carried} if listing else {}
    )
    if not (root / SUMS).is_file():
        report.missing.append(SUMS)
        report.reasons[SUMS] = MISSING
        return listed, listing or Listing(files=[])
    sums = parse_sums((root / SUMS).read_bytes())
    report.malformed += sums.malformed
    sums.digests.pop(SUMS, None)  # `sha256sum * > SHA256SUMS` lists the file that it is still writing
    expected = {path: Expected(path, digest) for path, digest in sums.digests.items()}
    if listing is None:
        return expected, Listing(files=[])
    pinned = {entry.path for entry in listing.pinned}
    for path in sorted((expected.keys() | listed.keys()) - {*MANIFESTS} - pinned):
        if path not in listed or path not in expected:
            has, lacks = (LISTING, SUMS) if path in listed else (SUMS, LISTING)
            report.malformed.append(f"{path}: {has} lists it, and {lacks} does not")
        elif listed[path].sha256 != expected[path].sha256:
            report.malformed.append(f"{path}: {SUMS} and {LISTING} give different digests")
            del listed[path]
    return expected | listed, listing


def _skipped_paths(root: Path) -> set[str]:
    """Return the paths that `fetch --skip` did not download."""
    return set(read_json(root / FETCHED).get("left_out", ())) if (root / FETCHED).is_file() else set()


def _expect_fixes(root: Path, expected: dict[str, Expected], report: VerificationReport) -> None:
    """Replace the packed versions by those of the fixes that have been applied since."""
    if not (root / apply_fixes.RECORD).is_file() or not (root / "fixes" / apply_fixes.SERIES).is_file():
        return
    try:
        series = {fix.id: fix for fix in apply_fixes.read_series(root / "fixes")}
        record = apply_fixes.read_record(root)
    except apply_fixes.Refused as error:
        report.malformed.append(str(error))
        return
    packed = _count_packed_fixes(record, expected.pop(apply_fixes.RECORD, None))
    for index, entry in enumerate(record):
        for change in series[entry["id"]].changes if entry["id"] in series else ():
            current = expected[change.path].sha256 if change.path in expected else None
            if current is None and index < packed:  # the source moved or deleted this file after the fix
                continue
            if current == change.before.sha256:  # otherwise the archive already held this fix
                expected.pop(change.path, None)
                if change.after.sha256:
                    expected[change.path] = Expected(change.path, change.after.sha256)
        for path, digest in entry.get("merged", {}).items():
            if expected.pop(path, None) and digest:
                expected[path] = Expected(path, digest)


def _count_packed_fixes(record: list[dict[str, Any]], packed_record: Expected | None) -> int:
    """Return how many of the record's first entries were in the archive's .fixes.json, of which we have the digest."""
    for count in range(len(record), 0, -1):
        digest = hashlib.sha256(apply_fixes.record_text(record[:count]).encode()).hexdigest()
        if packed_record and digest == packed_record.sha256:
            return count
    return 0


def _walk(root: Path, folder: str) -> Iterator[str]:
    """Yield the files under a folder that count as extra if they are not listed."""
    if not (root / folder).is_dir():
        return
    with os.scandir(root / folder) as entries:
        for entry in entries:
            path = f"{folder}/{entry.name}".removeprefix("/")
            if entry.name.startswith(".") or entry.name == "__pycache__" or path in (*MANIFESTS, *_USERS_FOLDERS):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(root, path)
            elif not entry.is_dir() and (folder or not entry.name.endswith(_SIGNATURES)):
                yield path
