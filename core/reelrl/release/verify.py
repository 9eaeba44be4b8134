"""Check a folder against its manifests: file contents, unlisted files, unpacked source, and consistency."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelrl.errors import ReelError
from reelrl.files import read_json
from reelrl.release import apply_fixes
from reelrl.release.hashing import MISSING, Expected, compare
from reelrl.release.listing import CARD, CORE, LISTING, MANIFESTS, ListedFile
from reelrl.release.manifests import Manifests, read_manifests
from reelrl.release.series import plan_on_archive, read_fixes
from reelrl.release.sums import SUMS
from reelrl.release.tensors import index_problems
from reelrl.types import ShowProgress, no_progress

FETCHED = ".fetch/record.json"
_SIGNATURES = (".sig", ".asc", ".minisig", ".sigstore", ".sigstore.json", ".gpg", ".sign")
UNSIGNED = " is not covered by it"
HUB_FILE = ".gitattributes"  # the Hub writes its own, which may stand where the source has one
_CODE = (CORE, "commands/", "fixes/", "tools/")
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
    is_foreign: bool = False  # whether someone else's tools made the release
    unvouched: list[str] = field(default_factory=list)  # in such a release, the files that no digest is given for
    signed: bool = False  # whether a key was given, and it signed all that was checked
    signature_problems: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.changed or self.missing or self.extra or self.malformed or self.signature_problems)

    def lines(self) -> list[str]:
        """Return one line of text for each problem."""
        return [
            *(f"signature: {line}" for line in self.signature_problems),
            *(f"changed: {path} {self.reasons[path]}" for path in self.changed),
            *(f"missing: {path} {self.reasons[path]}" for path in self.missing),
            *(f"extra: {path} is not listed" for path in self.extra),
            *(f"malformed: {line}" for line in self.malformed),
        ]

    def remedy(self) -> str:
        """Return advice for the kinds of problem that were found."""
        if self.signature_problems:
            return "check a fresh download, and the key; if it still fails, run none of it, and tell its author"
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
    key: Path | None = None,
) -> VerificationReport:
    """Verify the folder, and return a report. `quick` compares sizes, and hashes only what `still_hash` selects.

    With the author's public `key`, all digests have to go back to their signature.
    """
    manifests = read_manifests(root)
    expected, listing = dict(manifests.expected), manifests.listing
    report = VerificationReport(quick=quick, malformed=manifests.malformed, is_foreign=manifests.foreign is not None)
    if key:
        from reelrl.release.signing import signature_problem

        report.signature_problems = list(filter(None, [signature_problem(root, key)]))
    if not (root / SUMS).is_file():
        report.missing.append(SUMS)
        report.reasons[SUMS] = MISSING
    expected |= {entry.path: Expected(entry.path, entry.sha256, entry.size) for entry in listing.pinned}
    known = {path: file.sha256 or "" for path, file in expected.items()}
    source_unpacked = False
    for archive in listing.archives:
        members = [member for member in archive.members or () if member.path not in (CARD, HUB_FILE)]
        known |= {member.path: member.sha256 for member in members}
        if _is_unpacked(root, members):
            expected |= {member.path: Expected(member.path, member.sha256, member.size) for member in members}
            source_unpacked |= archive.path == CORE
        # `tar` brings back the README from before a later fix was announced in it.
        for card in (member for member in archive.members or () if member.path == CARD and source_unpacked):
            if apply_fixes.digest(root / CARD) == card.sha256:
                expected[CARD] = Expected(CARD, card.sha256)
    if listing.is_packed:
        _expect_fixes(root, expected, report, trusts_merges=not key)

    problems = compare(root, list(expected.values()), quick, show)
    if quick:
        problems |= compare(
            root, [file for file in expected.values() if file.path not in problems and still_hash(file)]
        )
    optional = _optional_paths(root, manifests, needs_code=bool(key))
    for path, problem in problems.items():
        if problem == MISSING and path in optional:
            report.not_fetched.append(path)
        else:
            (report.missing if problem.startswith(MISSING) else report.changed).append(path)
            report.reasons[path] = problem
    # Once the source is unpacked, users may add their own files anywhere except in the payload folders.
    # No signature covers those files, so with a key they count.
    has_source = source_unpacked or not listing.is_packed
    folders = listing.payload if listing.payload is not None and has_source and not key else [""]
    unlisted = sorted(path for folder in folders for path in _walk(root, folder) if path not in expected)
    sized = [path for path, file in expected.items() if not file.sha256 and path not in problems]
    report.extra, report.unvouched = ([], sorted(unlisted + sized)) if report.is_foreign else (unlisted, [])
    report.checked = len(expected) - len(report.not_fetched) - len(sized)
    if key:
        unsigned = [LISTING] * ((root / LISTING).is_file() and LISTING not in manifests.summed) + report.unvouched
        report.signature_problems = report.signature_problems or [path + UNSIGNED for path in unsigned]

    unreadable = problems.keys() | (known.keys() - expected.keys())
    report.malformed += index_problems(root, [*known, *report.unvouched], unreadable)
    if listing.payload and not any(path.startswith("fixes/") for path in unreadable):
        report.malformed += fix_problems(root)
    if listing.is_packed and report.ok and not (quick or source_unpacked or CORE in problems):
        conflicts = plan_on_archive(root, read_fixes(root)).conflicts
        report.malformed += [f"the fixes do not apply to {CORE}: {conflict}" for conflict in conflicts]
    for path, problem in check_data(root, known, unreadable) if check_data and not report.is_foreign else ():
        if path in known:
            report.malformed.append(f"{path}: {problem}")
        elif path not in report.reasons:
            report.missing.append(path)
            report.reasons[path] = problem
    report.signed = bool(key) and report.ok
    return report


def _is_unpacked(root: Path, members: list[ListedFile]) -> bool:
    """Return whether an archive was extracted here. A file or two at the top, such as a licence, do not show that."""
    present = [member.path for member in members if os.path.lexists(f"{root}/{member.path}")]
    return any("/" in path for path in present) or 2 * len(present) > len(members)


def fix_problems(root: Path) -> list[str]:
    """Return an error if the series can't be read, or one for each of its files that has the wrong digest."""
    try:
        changes = [change for fix in read_fixes(root) for change in fix.changes]
    except apply_fixes.Refused as error:
        return [str(error).partition("; ")[0]]
    versions = [version for change in changes for version in (change.before, change.after)]
    damaged = [v.copy for v in versions if v.copy and apply_fixes.digest(v.copy) != v.sha256]
    return [f"{path.relative_to(root)}: it is not the version that its fix.json gives" for path in damaged]


def _optional_paths(root: Path, manifests: Manifests, needs_code: bool) -> set[str]:
    """Return the files that may be absent: those that are pinned elsewhere, and those that `fetch --skip` left out.

    No signature covers the record of what was left out, so with `needs_code` it can't excuse a withheld fix or script.
    """
    foreign = manifests.foreign.entries.values() if manifests.foreign else ()
    pinned = {entry.path for entry in manifests.listing.pinned} | {
        entry.path for entry in foreign if entry.is_elsewhere
    }
    left_out = read_json(root / FETCHED).get("left_out", ()) if (root / FETCHED).is_file() else ()
    return pinned | {path for path in left_out if not (needs_code and path.startswith(_CODE))}


def _expect_fixes(root: Path, expected: dict[str, Expected], report: VerificationReport, trusts_merges: bool) -> None:
    """Replace the packed versions by those of the fixes that have been applied since.

    Anyone can record a merge by hand in .fixes.json, so no signature vouches for one.
    """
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
        for path, digest in entry.get("merged", {}).items() if trusts_merges else ():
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
