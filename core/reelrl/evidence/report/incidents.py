"""Summarize the data rows that runs skipped, recovered, shrank or truncated."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from reelrl.evidence.recorded import Arm, read_trajectories
from reelrl.evidence.verdict_text import Table

ACTIONS = ("skipped", "recovered", "shrunk", "truncated")
MAX_FILES, MAX_ROWS = 20, 50  # trajectory files read for each run, and rows listed in total


@dataclass(frozen=True)
class IncidentTables:
    """IncidentTables holds each arm's counts of affected rows, and a list of such rows with the reasons."""

    total: int
    counts: Table
    rows: Table


def incidents(arms: Sequence[Arm]) -> IncidentTables:
    """Count the affected rows from the metrics, and look up the reasons in the trajectories."""
    counts, rows = [["arm", *ACTIONS]], dict[tuple[str, str], list[str]]()
    totals = []
    for arm in arms:
        totals.append(total := Counter[str]())
        for run in arm.runs:
            files = []
            for line in run.metrics:
                for split, prefix in (("train", ""), ("val", "val/")):
                    found = {action: line.get(f"{prefix}rows/{action}") or 0 for action in ACTIONS}
                    total.update(found)
                    files += [run.folder.trajectory_path(split, line["step"])] * any(found.values())
            for line in (line for path in files[:MAX_FILES] if path.exists() for line in read_trajectories(path)):
                for note in line.get("notes", ()):
                    origin = str(line.get("origin"))
                    rows.setdefault(
                        (origin, note["action"]), [origin, note["action"], note["reason"].removeprefix(f"{origin}: ")]
                    )
        counts.append([arm.name, *(f"{total[action]:,}" for action in ACTIONS)])
    return IncidentTables(
        sum(total.total() for total in totals), counts, [["row", "was", "because"], *list(rows.values())[:MAX_ROWS]]
    )
