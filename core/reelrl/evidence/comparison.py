"""Compare a reproduced run with the recorded one."""

from dataclasses import dataclass
from typing import Any, Literal

from reelrl.evidence import intervals
from reelrl.evidence.criteria import accuracy_difference
from reelrl.evidence.recorded import RecordedRun
from reelrl.runs.folder import NOT_REPEATABLE

Result = Literal["identical", "within rounding", "within noise", "different"]


@dataclass(frozen=True)
class Comparison:
    """A Comparison says whether a reproduced run matches the recorded one, and where it differs."""

    name: str
    result: Result
    details: list[str]
    environment: list[str]  # differences in versions, machine, source and fixes


def compare(recorded: RecordedRun, repeated: RecordedRun) -> Comparison:
    """Compare all metrics but timings exactly; if they differ, test whether the difference is within noise."""
    environment = environment_changes(recorded, repeated)
    if (first := _first_change(recorded, repeated)) is None:
        return Comparison(
            recorded.name, "identical", [f"every metric but time, in all {recorded.last_step} steps"], environment
        )
    details = _changes(
        *({k: v for k, v in run.experiment.items() if k != "digest of source"} for run in (recorded, repeated))
    )
    if recorded.last_step != repeated.last_step:
        details.append(f"steps: {recorded.last_step} -> {repeated.last_step}")
    measured = {}
    if step := max(recorded.validations.keys() & repeated.validations.keys(), default=0):
        measured[f"accuracy at step {step}"] = accuracy_difference([((repeated, step), (recorded, step))])
    old, new = (run.curve("reward/mean") for run in (recorded, repeated))
    if rewards := {str(step): new[step] - old[step] for step in old.keys() & new.keys()}:
        measured["reward"] = intervals.paired([rewards], extreme=max(map(abs, rewards.values())))
    is_noise = (
        not details
        and bool(measured)
        and all(not isinstance(m, str) and m.low <= 0 <= m.high for m in measured.values())
    )
    details += [first, *(f"{name}: {found}" for name, found in measured.items())]
    return Comparison(recorded.name, "within noise" if is_noise else "different", details, environment)


def environment_changes(recorded: RecordedRun, repeated: RecordedRun) -> list[str]:
    """Describe how the versions, machines, source and fixes of two runs differ."""
    return _changes(_environment(recorded), _environment(repeated))


def _first_change(recorded: RecordedRun, repeated: RecordedRun) -> str | None:
    """Describe the first metric that differs. Extra metrics are ignored, since a later version may record more."""
    new = {line["step"]: line for line in repeated.metrics}
    for line in recorded.metrics:
        for key, value in line.items():
            if not key.startswith(NOT_REPEATABLE) and (found := new.get(line["step"], {}).get(key)) != value:
                return f"first at step {line['step']}, {key}: {value} -> {found}"
    return None if recorded.last_step == repeated.last_step else f"first after step {recorded.last_step}"


def _environment(run: RecordedRun) -> dict[str, Any]:
    record = run.record
    source = {"source": run.experiment.get("digest of source"), "fixes": record.get("fixes")}
    return record.get("versions", {}) | record.get("machine", {}) | source


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [f"{key}: {old.get(key)} -> {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]
