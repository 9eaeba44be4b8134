"""Record a fix from two source trees. apply_fixes.py reads what this writes."""

import difflib
import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelrl.errors import InputError
from reelrl.files import atomic, is_executable, read_json, remove_folder, write_json, write_text
from reelrl.output_lock import writing_in
from reelrl.release import apply_fixes
from reelrl.release.apply_fixes import FIX_ID, RECORD, SERIES, Fix
from reelrl.release.leaks import find_secret
from reelrl.release.listing import CORE, DOCUMENTS, MANIFESTS
from reelrl.release.manifests import own_listing
from reelrl.release.pack import prove_series, relist_fixes
from reelrl.release.sums import SIGNATURE
from reelrl.release.tree import matches, source_files

_NOT_SOURCE = ("fixes", "checkpoints", "environments", "*.tar", RECORD, *DOCUMENTS, *MANIFESTS, SIGNATURE)
_TESTS = ("tests/test_*", "tests/*/test_*", "*/test_*.py", "test_*.py", "*_test.py")
log = logging.getLogger(__name__)


def new_fix(
    name: str,
    before: Path,
    after: Path,
    folder: Path,
    *,
    description: str = "",
    evidence: Sequence[Path] = (),
    tests: Sequence[str] = (),
    only: Sequence[str] = (),
    optional: bool = False,
    base: str | None = None,
) -> list[str]:
    """Add the difference between two trees to the series in `folder`. Returns the paths that it touches."""
    release = folder.absolute().parent
    listing = own_listing(release) if folder.absolute().name == "fixes" else None
    with writing_in(folder), writing_in(release) if listing else nullcontext():
        series = apply_fixes.read_series(folder) if (folder / SERIES).exists() else []
        _check_request(name, series, folder, evidence)
        if base is not None and not re.fullmatch(r"[0-9a-f]{40,64}", base):
            raise InputError(f"--base {base} is not a commit's full hash; give what `git rev-parse` prints for it")
        header = (read_json(folder / SERIES) if (folder / SERIES).exists() else {}) | ({"base": base} if base else {})
        trees = {"before": before, "after": after}
        files = _differences(trees, only, folder)
        paths = [file["path"] for file in files]
        _warn_of_conflicts(name, series, files)
        if (folder / name).exists():  # left by an interrupted attempt
            remove_folder(folder / name)
        with atomic(folder / name) as scratch:
            for file in files:
                for side in filter(file.get, trees):
                    _copy(trees[side] / file["path"], scratch / "files" / f"{file['path']}.{side}")
            for path in evidence:
                _copy(path, scratch / "evidence" / path.name)
            write_text(scratch / "fix.diff", "".join(_diff(file, before, after) for file in files), exact=True)
            changed_tests = [file["path"] for file in files if file["after"] and matches(file["path"], _TESTS)]
            facts = {
                "id": name,
                "description": description,
                "optional": optional,
                "tests": list(tests or changed_tests),
            }
            facts |= {"evidence": [f"evidence/{path.name}" for path in evidence], "files": files}
            write_json(scratch / "fix.json", facts, exact=True)
            if listing and listing.is_packed and (release / CORE).is_file():
                prove_series(release, [*series, replace(apply_fixes.read_fix(scratch), id=name)])
        write_json(folder / SERIES, header | {"fixes": [*(fix.id for fix in series), name]})
        _record_in(after, before, series, name)
        if listing:
            relist_fixes(release)
    return paths


def _check_request(name: str, series: list[Fix], folder: Path, evidence: Sequence[Path]) -> None:
    if not re.fullmatch(FIX_ID, name) or name == SERIES:
        raise InputError(f"{name!r} can't name a fix; use letters, digits, dots, dashes and underscores")
    if any(fix.id == name for fix in series) or (
        (folder / name).exists() and not (folder / name / "fix.json").exists()
    ):
        raise InputError(f"{folder / name} already exists; a fix never changes, so give the new one another name")
    for path in evidence:
        if not path.is_file() or [other.name for other in evidence].count(path.name) > 1:
            raise InputError(f"--evidence {path} is not a file, or another has its name; check it")
        if secret := find_secret(str(path), path):
            raise InputError(f"{secret}; remove it")


def _differences(trees: dict[str, Path], only: Sequence[str], folder: Path) -> list[dict[str, Any]]:
    paths = set()
    for tree in trees.values():
        inside = (
            [str(folder.resolve().relative_to(tree.resolve()))] if tree.resolve() in folder.resolve().parents else []
        )
        paths |= {path for path in source_files(tree) if not matches(path, [*_NOT_SOURCE, *inside])}
    files = []
    for path in sorted(path for path in paths if not only or matches(path, only)):
        versions = {side: _version(tree / path) for side, tree in trees.items()}
        if versions["before"] == versions["after"]:
            continue
        if not path.isprintable() or any((tree / path).is_symlink() for tree in trees.values()):
            raise InputError(
                f"{path!r} is a link or has an unusual name, which a fix can't carry; leave it out with --only"
            )
        # Both versions are published, so a fix can't be the way to take a secret out.
        for side in filter(versions.get, trees):
            if secret := find_secret(str(trees[side] / path), trees[side] / path):
                raise InputError(f"{secret}, and a fix holds whole files; remove it, or leave the file out with --only")
        files.append({"path": path, **versions})
    if not files:
        where = f" within --only {' '.join(only)}" if only else ""
        raise InputError(
            f"{trees['before']} and {trees['after']} have the same source{where}; there is nothing to record"
        )
    return files


def _version(path: Path) -> dict[str, Any] | None:
    return {"sha256": apply_fixes.digest(path), "executable": is_executable(path)} if path.is_file() else None


def _warn_of_conflicts(name: str, series: list[Fix], files: list[dict[str, Any]]) -> None:
    last = {change.path: (fix, change) for fix in series for change in fix.changes}
    for file in (file for file in files if file["path"] in last):
        fix, change = last[file["path"]]
        if fix.optional or change.after.sha256 != (file["before"] or {}).get("sha256"):
            cause = "is optional" if fix.optional else "--before lacks its version (apply the series there first)"
            log.warning(f"{fix.id} also touches {change.path}, and {cause}: some will have to merge {name} by hand")


def _record_in(after: Path, before: Path, series: list[Fix], name: str) -> None:
    """Add the fix to the newer tree's .fixes.json, so that it counts as included however its files change later."""
    states = apply_fixes.plan_apply(before, series).states
    earlier = [{"id": fix.id} for fix in series if states[fix.id] in ("included", "merged")]
    record = {entry["id"]: entry for entry in (*earlier, *apply_fixes.read_record(after), {"id": name})}
    write_text(after / RECORD, apply_fixes.record_text(list(record.values())))


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _diff(file: dict[str, Any], before: Path, after: Path) -> str:
    """Return a unified diff in git's format, for review and manual merges. apply_fixes.py copies whole files."""
    path, old, new = file["path"], file["before"], file["after"]
    modes = [version and ("100755" if version["executable"] else "100644") for version in (old, new)]
    header = f"diff --git a/{path} b/{path}\n"
    if not old or not new:
        header += f"new file mode {modes[1]}\n" if new else f"deleted file mode {modes[0]}\n"
    elif modes[0] != modes[1]:
        header += f"old mode {modes[0]}\nnew mode {modes[1]}\n"
    names = f"a/{path}" if old else "/dev/null", f"b/{path}" if new else "/dev/null"
    contents = (before / path).read_bytes() if old else b"", (after / path).read_bytes() if new else b""
    texts = [content.decode(errors="replace") for content in contents]
    if any(b"\0" in content or text.encode() != content for content, text in zip(contents, texts, strict=True)):
        return header + f"Binary files {names[0]} and {names[1]} differ\n"
    old_lines, new_lines = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in texts)
    lines = difflib.unified_diff(old_lines, new_lines, *names)
    return header + "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )
