#!/usr/bin/env python3
"""Bring a source tree up to date with the fixes in fixes/: all of them or none.

A file is replaced only if it is a version that the series knows. Repeating the command is safe, after a kill too.
Exits with 0 when the fixes are included (with --check: or would apply), 1 when refused, and 2 on bad input.
"""

# This file runs before anything is installed: it keeps to the standard library of Python 3.8.
from __future__ import annotations

import argparse
import contextlib
import fcntl
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator, Sequence

FORMAT = 1
SERIES = "series.json"
RECORD = ".fixes.json"  # lists the fixes that a source tree includes
PENDING = ".fixes-pending"  # holds the staged files and the journal while a tree is being changed
FIX_ID = r"[A-Za-z0-9][A-Za-z0-9._-]*"


class Refused(Exception):
    """The fixes can't be applied safely, so nothing was written."""

    exit_code = 1


class BadInput(Refused):
    """The arguments are wrong, the series can't be read, or another process has the tree."""

    exit_code = 2


@dataclass(frozen=True)
class FileVersion:
    """A FileVersion describes one state of a file. All fields are None if the file does not exist in that state."""

    sha256: str | None = None
    executable: bool | None = None
    copy: Path | None = None


@dataclass(frozen=True)
class FileChange:
    """A FileChange gives one file's versions before and after a fix."""

    path: str
    before: FileVersion
    after: FileVersion


@dataclass(frozen=True)
class Fix:
    """A Fix holds the contents of one fix.json."""

    id: str
    description: str
    optional: bool
    tests: list[str]
    changes: list[FileChange]


@dataclass
class FixPlan:
    """A FixPlan holds the files to write, the new contents of .fixes.json, each fix's state, and any conflicts."""

    record: list[dict[str, Any]]
    writes: dict[str, FileVersion] = field(default_factory=dict)
    states: dict[str, str] = field(default_factory=dict)  # included, merged, optional, pending, refused or reverted
    conflicts: list[str] = field(default_factory=list)


def stays_inside(path: object) -> bool:
    """Return whether this is a plain relative path, which can't leave its root or reach into .git."""
    return isinstance(path, str) and "\0" not in path and not {"", ".", "..", ".git"} & set(path.split("/"))


def digest(path: Path) -> str | None:
    """Return the file's SHA-256, or None if there is no such file."""
    if not path.is_file():
        return None
    found = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            found.update(block)
    return found.hexdigest()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a versioned JSON file's contents, and turn any error in the block into BadInput."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise BadInput(f"{path} has format {content['format']}; use the apply_fixes.py that came with it")
        yield content
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"{path} can't be read ({type(error).__name__}: {error}); download it again") from error


def read_series(folder: Path) -> list[Fix]:
    """Read the fixes in the order that series.json gives."""
    if not (folder / SERIES).exists():
        raise BadInput(f"{folder / SERIES} does not exist; give the folder of fixes with --fixes")
    with _reading(folder / SERIES) as series:
        ids = series["fixes"]
        if not isinstance(ids, list) or len(set(ids)) < len(ids) or not all(re.fullmatch(FIX_ID, i) for i in ids):
            raise ValueError("an id is repeated or not a plain name")
    return [read_fix(folder / name) for name in ids]


def read_fix(folder: Path) -> Fix:
    """Read the fix in one folder of the series."""
    with _reading(folder / "fix.json") as fix:
        changes = []
        for entry in fix["files"]:
            path = entry["path"]
            if not stays_inside(path) or path.split("/")[0] in (RECORD, PENDING):
                raise ValueError(f"the path {path!r} leaves the source tree")
            before, after = (
                FileVersion(entry[side]["sha256"], entry[side]["executable"], folder / "files" / f"{path}.{side}")
                if entry[side]
                else FileVersion()
                for side in ("before", "after")
            )
            changes.append(FileChange(path, before, after))
        return Fix(folder.name, str(fix["description"]), bool(fix["optional"]), list(fix["tests"]), changes)


def read_record(root: Path) -> list[dict[str, Any]]:
    """Return the fixes that the tree includes, oldest first.

    Each entry has an "id". A fix that was merged by hand also has "merged", which maps each merged path to its digest
    at that time.
    """
    if not (root / RECORD).exists():
        return []
    with _reading(root / RECORD) as record:
        return [dict(entry, id=str(entry["id"])) for entry in record["included"]]


def record_text(record: list[dict[str, Any]]) -> str:
    """Return the contents of .fixes.json for these entries."""
    return json.dumps({"format": FORMAT, "included": record}, indent=1) + "\n"


def _versions(fixes: Sequence[Fix], path: str, side: str) -> set[str | None]:
    return {getattr(change, side).sha256 for fix in fixes for change in fix.changes if change.path == path}


def _was_undone(root: Path, series: list[Fix], index: int, entry: dict[str, Any]) -> bool:
    """Return whether a recorded fix's files are back at older versions, as after extracting core.tar again."""
    undone = False
    for change in series[index].changes:
        found = digest(root / change.path)
        if found in _versions(series[index:], change.path, "after") | {entry.get("merged", {}).get(change.path, "")}:
            continue
        if found is None or found not in _versions(series[: index + 1], change.path, "before"):
            return False  # newer source, or the user's own work
        undone = True
    return undone


def plan_apply(root: Path, series: list[Fix], chosen: Sequence[str] = (), merged: Sequence[str] = ()) -> FixPlan:
    """Plan to apply every required fix and the `chosen` optional ones, and to record those `merged` by hand."""
    ids = [fix.id for fix in series]
    for name in (*chosen, *merged):
        if name not in ids:
            raise BadInput(f"there is no fix {name}; the series has {', '.join(ids) or 'none'}")
    plan = FixPlan(read_record(root))
    recorded = {entry["id"]: entry for entry in plan.record}
    for index, fix in enumerate(series):
        entry = recorded.get(fix.id)
        if entry and not _was_undone(root, series, index, entry):
            plan.states[fix.id] = "merged" if entry.get("merged") else "included"
        elif fix.optional and not entry and fix.id not in (*chosen, *merged):
            plan.states[fix.id] = "optional"
        else:
            _plan_fix(root, fix, series[index:], fix.id in merged, plan)
    return plan


def _plan_fix(root: Path, fix: Fix, from_here: list[Fix], is_merged: bool, plan: FixPlan) -> None:
    unknown, writes = {}, {}
    for change in fix.changes:
        found = plan.writes[change.path].sha256 if change.path in plan.writes else digest(root / change.path)
        if found == change.before.sha256:
            writes[change.path] = change.after
        elif found not in _versions(from_here, change.path, "after"):
            unknown[change.path] = found
            if not is_merged:
                plan.conflicts.append(_conflict(root, fix, change, found, change.after))
    plan.writes.update(writes)
    plan.record = [entry for entry in plan.record if entry["id"] != fix.id]
    plan.record.append({"id": fix.id, "merged": unknown} if unknown else {"id": fix.id})
    if unknown:
        plan.states[fix.id] = "merged" if is_merged else "refused"
    else:
        plan.states[fix.id] = "pending" if writes else "included"


def _conflict(root: Path, fix: Fix, change: FileChange, found: str | None, goal: FileVersion) -> str:
    problem = f"has changes that {fix.id} does not know" if found else f"is missing, and {fix.id} changes it"
    reference = f"the complete version to reach is {goal.copy}" if goal.copy else "the file is to be removed"
    return f"{root / change.path} {problem}; {reference}"


def plan_revert(root: Path, series: list[Fix]) -> FixPlan:
    """Plan to revert the fix that was applied last."""
    current, by_id = plan_apply(root, series), {fix.id: fix for fix in series}
    included = [e for e in current.record if current.states.get(e["id"], "included") in ("included", "merged")]
    plan = FixPlan(included[:-1])
    if not included:
        return plan
    fix = by_id.get(included[-1]["id"])
    if fix is None:
        raise BadInput(f"the newest fix in {root}, {included[-1]['id']}, is not in this series; give a newer --fixes")
    for change in fix.changes:
        found = digest(root / change.path)
        if found == change.after.sha256:
            plan.writes[change.path] = change.before
        elif found != change.before.sha256:
            plan.conflicts.append(_conflict(root, fix, change, found, change.before))
    plan.states[fix.id] = "reverted"
    return plan


def check_plan(root: Path, plan: FixPlan) -> None:
    """Raise Refused if the plan has conflicts, writes outside the tree, or needs a damaged file."""
    if plan.conflicts:
        flags = " ".join(f"--merged {name}" for name, state in plan.states.items() if state == "refused")
        remedy = "Save your changes elsewhere, copy those versions over yours and run this again"
        remedy += f", or merge each fix.diff into your files and run this with {flags}" if flags else ""
        raise Refused("\n".join(["nothing was written:", *plan.conflicts, remedy]))
    for path, version in plan.writes.items():
        target = root / path
        if root.resolve() not in (target.parent.resolve() / target.name).parents:
            raise Refused(f"nothing was written: {target} lies behind a link that leaves {root}; use a real folder")
        if version.copy and digest(version.copy) != version.sha256:
            raise Refused(f"nothing was written: {version.copy} is missing or damaged; download it again")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _put(root: Path, path: str, staged: Path) -> None:
    """Rename a file into place, so that nothing is written through a link. Without a staged file, remove it."""
    target = root / path
    if os.path.lexists(staged):
        target.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(target)
        _sync(target.parent)
        return
    if target.is_file() or target.is_symlink():
        target.unlink()
    for folder in list(Path(path).parents)[:-1]:
        with contextlib.suppress(OSError):  # rmdir removes only empty folders
            (root / folder).rmdir()


def _stage(version: FileVersion, target: Path, staged: Path) -> None:
    assert version.copy is not None
    shutil.copyfile(version.copy, staged)
    mode = (target if target.is_file() else staged).stat().st_mode & 0o777
    if bool(mode & 0o100) != version.executable:
        mode = mode | (mode & 0o444) >> 2 if version.executable else mode & ~0o111
    staged.chmod(mode)


def apply_plan(root: Path, plan: FixPlan) -> None:
    """Execute the plan as one transaction.

    The new files are staged, the old ones are backed up, and a journal lists both. Deleting the journal commits.
    """
    if not plan.writes and plan.record == read_record(root):
        return
    pending = root / PENDING
    pending.mkdir()
    try:
        writes = {**plan.writes, RECORD: FileVersion()}
        if plan.record:
            (pending / "record").write_text(record_text(plan.record), encoding="utf-8")
            writes[RECORD] = FileVersion(digest(pending / "record"), False, pending / "record")
        # Removals go first, so that a file can take a folder's place.
        steps = sorted(writes.items(), key=lambda item: item[1].sha256 is not None)
        for number, (path, version) in enumerate(steps):
            if version.copy:
                _stage(version, root / path, pending / f"{number}.new")
            if (root / path).is_file():
                shutil.copy2(root / path, pending / f"{number}.old", follow_symlinks=False)
        journal = [[path, version.sha256, digest(root / path)] for path, version in steps]
        (pending / "draft").write_text(json.dumps({"format": FORMAT, "steps": journal}))
        for staged in pending.iterdir():
            if not staged.is_symlink():
                _sync(staged)
        (pending / "draft").replace(pending / "journal")
        _sync(pending)
        for number, (path, _) in enumerate(steps):
            _put(root, path, pending / f"{number}.new")
        (pending / "journal").unlink()
    finally:
        recover(root)


def recover(root: Path) -> None:
    """Roll back an unfinished transaction. A file that someone has edited since is left as it is."""
    pending = root / PENDING
    if (pending / "journal").exists():
        with _reading(pending / "journal") as journal:
            steps = [(i, path, new, old) for i, (path, new, old) in enumerate(journal["steps"]) if stays_inside(path)]
        for number, path, new, old in reversed(steps):
            backup = pending / f"{number}.old"
            if digest(root / path) in (new, None) and (old is None or os.path.lexists(backup)):
                _put(root, path, backup)
        (pending / "journal").unlink()
    if pending.exists():
        shutil.rmtree(pending)


@contextlib.contextmanager
def _locked(root: Path, check: bool) -> Iterator[None]:
    """Lock the tree, as reelrl's own commands do. A check waits for a writer, and a second writer is refused."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH if check else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise BadInput(f"another process is writing {root}; wait until it ends, and run this again") from error
        except OSError:  # some cluster file systems have no locks
            pass
        yield
    finally:
        os.close(descriptor)


def run(
    root: Path, fixes: Path, check: bool, revert: bool = False, chosen: Sequence[str] = (), merged: Sequence[str] = ()
) -> None:
    """Apply, revert or check, and print each fix's state."""
    if not root.is_dir():
        raise BadInput(f"{root} is not a folder; give the source tree with --root")
    series = read_series(fixes)
    with _locked(root, check):
        if not check:
            recover(root)
        elif (root / PENDING / "journal").exists():
            print("An earlier run was interrupted, and the tree is half changed. Run this without --check.")
        plan = plan_revert(root, series) if revert else plan_apply(root, series, chosen, merged)
        touched = [root / change.path for fix in series for change in fix.changes if change.before.copy]
        if plan.conflicts and (root / "core.tar").exists() and not any(path.exists() for path in touched):
            raise Refused(f"nothing was written: the source is not unpacked in {root}; run `tar -xf core.tar` there")
        check_plan(root, plan)
        if not check:
            apply_plan(root, plan)
    wording = {
        "pending": "would apply" if check else "applied",
        "reverted": "would be reverted" if check else "reverted",
        "merged": "included, merged by hand",
        "optional": "optional, not included (add it with --with)",
    }
    for fix in series:
        state = plan.states.get(fix.id)
        if state:
            tests = f" Its tests: {' '.join(fix.tests)}" if state == "pending" and fix.tests else ""
            print(f"{fix.id}: {wording.get(state, state)}. {fix.description}{tests}")
    others = [entry["id"] for entry in plan.record if entry["id"] not in {fix.id for fix in series}]
    for name in [] if revert else others:
        print(f"{name}: included. It is not in {fixes}, which is older than this tree.")
    if not plan.states and not others:
        print("No fix is included, so none was reverted." if revert else "The series has no fixes.")


def run_tests(root: Path, fixes: Path, python: str | None = None) -> None:
    """Run the tests of the fixes that the tree includes, with pytest. Raise Refused if they do not pass."""
    series = read_series(fixes)
    states = plan_apply(root, series).states
    named = [test for fix in series if states[fix.id] in ("included", "merged") for test in fix.tests]
    tests = [t for t in dict.fromkeys(named) if stays_inside(t.rstrip("/")) and (root / t.partition("::")[0]).exists()]
    for test in (test for test in dict.fromkeys(named) if test not in tests):
        print(f"{test} is not in {root} any more, and is not run.")
    if not tests:
        print("There are no tests to run.")
        return
    own = root.absolute() / ".venv/bin/python"
    python = python or str(own if own.exists() else sys.executable)
    python = str(Path(python).absolute()) if "/" in python else python  # the tests run in another folder
    if not shutil.which(python) or subprocess.run([python, "-c", "import pytest"], capture_output=True).returncode:
        raise BadInput(f"the fixes are applied, but {python} has no pytest; install it, or give another with --python")
    paths = [str(root.absolute()), str(root.absolute() / "core"), os.environ.get("PYTHONPATH", "")]
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, paths)))
    sys.stdout.flush()
    if subprocess.run([python, "-m", "pytest", "-q", "--", *tests], cwd=root, env=environment).returncode:
        raise Refused("the fixes are applied, but their tests did not pass; see above, and tell the release's author")


def escape_unprintable() -> None:
    """Make standard output escape the characters that the locale can't encode, instead of raising."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    release = Path(__file__).absolute().parents[1]  # not resolved: in the Hub's cache this file is a link
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=release, help="the source tree (default: the folder above tools/)")
    parser.add_argument("--fixes", type=Path, help="the series (default: fixes/ in the tree, or else beside tools/)")
    parser.add_argument("--check", action="store_true", help="write nothing; only say what would happen")
    parser.add_argument("--revert", action="store_true", help="revert the newest fix")
    parser.add_argument("--test", action="store_true", help="then run the included fixes' tests, with pytest")
    parser.add_argument("--python", help="the Python for --test (default: the tree's .venv, or else this one)")
    many: dict[str, Any] = {"action": "append", "default": [], "metavar": "ID"}
    parser.add_argument("--with", dest="chosen", help="also apply this optional fix", **many)
    parser.add_argument("--merged", help="record that you merged this fix into your own changes by hand", **many)
    given = parser.parse_args(arguments)
    if given.revert and (given.chosen or given.merged):
        parser.error("--revert goes with neither --with nor --merged")
    if given.test and (given.check or given.revert):
        parser.error("--test goes with neither --check nor --revert")
    fixes = given.fixes or (given.root if (given.root / "fixes" / SERIES).exists() else release) / "fixes"
    try:
        run(given.root, fixes, given.check, given.revert, given.chosen, given.merged)
        if given.test:
            run_tests(given.root, fixes, given.python)
    except Refused as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except OSError as error:
        print(f"error: {error}; nothing was changed. Check the permissions and the free space", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    escape_unprintable()
    sys.exit(main())
