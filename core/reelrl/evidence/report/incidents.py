"""The rows that were skipped or recovered."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from reelrl.evidence.recorded import Arm, trajectories
from reelrl.evidence.verdict_text import Table
from reelrl.runs.folder import trajectory_file

ACTIONS = ("skipped", "recovered", "shrunk")
MOST_FILES, MOST_ROWS = 20, 50  # read for each run, and listed in all


@dataclass(frozen=True)
class Incidents:
    total: int
    counts: Table
    rows: Table


def incidents(arms: Sequence[Arm]) -> Incidents:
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
                    files += [run.path / trajectory_file(split, line["step"])] * any(found.values())
            for line in (line for path in files[:MOST_FILES] if path.exists() for line in trajectories(path)):
                for note in line.get("notes", ()):
                    origin = str(line.get("origin"))
                    rows.setdefault(
                        (origin, note["action"]), [origin, note["action"], note["reason"].removeprefix(f"{origin}: ")]
                    )
        counts.append([arm.name, *(f"{total[action]:,}" for action in ACTIONS)])
    return Incidents(
        sum(total.total() for total in totals), counts, [["row", "was", "because"], *list(rows.values())[:MOST_ROWS]]
    )
