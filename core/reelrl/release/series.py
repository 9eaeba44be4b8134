"""Prove that a packed release's fixes apply to its archived source."""

import tarfile
import tempfile
from pathlib import Path

from reelrl.files import link_or_copy
from reelrl.release import apply_fixes
from reelrl.release.apply_fixes import Fix, FixPlan
from reelrl.release.listing import CORE


def read_fixes(root: Path) -> list[Fix]:
    """Return the folder's series, which may be absent."""
    return apply_fixes.read_series(root / "fixes") if (root / "fixes" / apply_fixes.SERIES).exists() else []


def later_fixes(root: Path) -> list[Fix]:
    """Return the fixes that a recipient applies, because the archived source does not include them."""
    series = read_fixes(root) if (root / CORE).exists() else []
    states = plan_on_archive(root, series).states
    return [fix for fix in series if states.get(fix.id) == "pending"]


def plan_on_archive(root: Path, series: list[Fix]) -> FixPlan:
    """Plan the required fixes as on a fresh unpack, from a temporary copy of just the files that they touch."""
    if not series:
        return FixPlan([])
    touched = {apply_fixes.RECORD, *(change.path for fix in series for change in fix.changes)}
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(root / CORE) as archive:
        tree, members = Path(scratch), {m.name: m for m in archive if m.name in touched and m.isreg()}
        archive.extractall(tree, members.values(), filter="data")
        for path in touched - members.keys() - {apply_fixes.RECORD}:
            if path.startswith(("commands/", "tools/", "data/")) and (root / path).is_file():  # these are not archived
                link_or_copy(root / path, tree / path, link=True)
        plan = apply_fixes.plan_apply(tree, series)
    plan.conflicts = [conflict.partition("; ")[0].removeprefix(f"{tree}/") for conflict in plan.conflicts]
    return plan
