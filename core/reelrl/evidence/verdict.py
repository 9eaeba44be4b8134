"""Apply the criteria to each arm of an experiment, and combine the findings into a verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from reelrl.errors import count
from reelrl.evidence.criteria import (
    Criteria,
    Finding,
    Outcome,
    check_finite,
    check_floor,
    check_headline,
    check_learned,
    check_length,
    check_mirror,
    check_reward,
)
from reelrl.evidence.recorded import Arm, RecordedRun


@dataclass(frozen=True)
class ArmVerdict:
    """An ArmVerdict holds one arm's outcome and findings. Its fields are stored in `verdict.json`."""

    name: str
    verdict: Outcome
    findings: list[Finding]
    labels: list[str]
    seeds: list[int] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    step: int | None = None  # the step at which it is compared with the control
    accuracy: float | None = None  # at that step
    start: float | None = None  # the accuracy at step 0


@dataclass(frozen=True)
class Verdict:
    """A Verdict holds the outcome of the whole experiment, and that of each arm."""

    verdict: Outcome
    arms: list[ArmVerdict]  # the control first
    differences: dict[str, list[Any]]  # for each setting in which they differ, each arm's value
    criteria: Criteria

    @property
    def reasons(self) -> list[str]:
        """List the findings that did not pass, fatal ones first and without duplicates."""
        found = [(arm.name, f) for arm in self.arms for f in arm.findings if f.outcome != "PASS"]
        found.sort(key=lambda pair: not pair[1].is_fatal)
        return list(
            dict.fromkeys(
                f.message if f.criterion == "learned" or f.message.startswith(f"{name}: ") else f"{name}: {f.message}"
                for name, f in found
            )
        )

    def as_json(self) -> dict[str, Any]:
        """Return the content of `verdict.json`."""
        needed = [f.questions_needed for arm in self.arms for f in arm.findings if f.questions_needed]
        return {
            "format": 1,
            "verdict": self.verdict,
            "reasons": self.reasons,
            "questions_needed": max(needed, default=None),
            "arms": list(map(asdict, self.arms)),
            "differences": self.differences,
            "criteria": self.criteria.model_dump(),
        }


def judge(arms: Sequence[Arm], criteria: Criteria) -> Verdict:
    """Judge every arm against the first, which is the control."""
    judged = [_judge_arm(arm, arms[0], criteria) for arm in arms]
    return Verdict(_outcome(f for arm in judged for f in arm.findings), judged, _differences(arms), criteria)


def _outcome(findings: Iterable[Finding]) -> Outcome:
    """Combine findings: a fatal failure comes first, then INCONCLUSIVE, then any other failure."""
    outcomes = {"fatal" if finding.is_fatal else finding.outcome for finding in findings}
    if "fatal" not in outcomes and "INCONCLUSIVE" in outcomes:
        return "INCONCLUSIVE"
    return "FAIL" if outcomes - {"PASS"} else "PASS"


def _judge_arm(arm: Arm, control: Arm, criteria: Criteria) -> ArmVerdict:
    if not any(run.metrics for run in arm.runs):
        missing = Finding("headline", "INCONCLUSIVE", f"it was not run: {arm.runs[0].why_empty}")
        findings = [*filter(lambda found: found.is_fatal, [check_finite(arm)]), missing]
        return ArmVerdict(arm.name, _outcome(findings), findings, ["not run"])
    pairs = _pair_runs(arm, control)
    step = max(set.intersection(*({*run.validations} for pair in pairs for run in pair)) - {0}, default=None)
    runs, accuracy = [run for run, _ in pairs], None
    found = [check_finite(arm), check_length(arm, criteria), check_mirror(arm, criteria)]
    if step is None:
        remedy = "score a checkpoint of the same step in each with `reelrl eval`"
        if dead := [run for pair in pairs for run in pair if run.status == "dead"]:
            remedy = f"{dead[0].name} was killed, so resume it with the command that started it"
        elif any(run.status == "running" for pair in pairs for run in pair):
            remedy = "wait for the next"
        found.append(Finding("headline", "INCONCLUSIVE", f"no validation after step 0 can be compared; {remedy}"))
    else:
        accuracy = _accuracy(runs, step)
        found.append(check_learned([base for _, base in pairs], step, criteria))
        if arm is not control:
            found += [check_headline(pairs, step, criteria), check_reward(pairs, step, criteria)]
        elif accuracy is not None:
            found.append(check_floor(accuracy, criteria))
    findings = list(filter(None, found))
    seeds, commands = [run.settings.train.seed for run in runs], [run.command for run in runs if run.command]
    labels = _labels(arm, pairs, step)
    return ArmVerdict(
        arm.name, _outcome(findings), findings, labels, seeds, commands, step, accuracy, _accuracy(runs, 0)
    )


def _pair_runs(arm: Arm, control: Arm) -> list[tuple[RecordedRun, RecordedRun]]:
    """Pair the arm's runs with the control's: by seed if they share any, and otherwise in order."""
    by_seed = {run.settings.train.seed: run for run in control.runs}
    shared = [(run, by_seed[run.settings.train.seed]) for run in arm.runs if run.settings.train.seed in by_seed]
    return shared or list(zip(arm.runs, control.runs, strict=False))


def _accuracy(runs: list[RecordedRun], step: int) -> float | None:
    scores = [run.scores(step) if step in run.validations else None for run in runs]
    return fmean(found.mean for found in scores if found) if all(scores) else None


def _labels(arm: Arm, pairs: list[tuple[RecordedRun, RecordedRun]], step: int | None) -> list[str]:
    """List the caveats to show beside an arm, such as a run that stopped early."""
    labels = []
    for run, control in pairs:
        planned = max(run.settings.train.steps * ("settings" in run.record), control.last_step)
        if run.status == "finished" and run.settings.train.steps <= run.last_step < planned:
            labels.append(f"finished after {count(run.last_step, 'step')}, and the control has {planned}")
        elif run.last_step < planned:
            state = {"running": "still running", "dead": "killed"}.get(run.status or "", "cut short")
            labels.append(f"{state} at step {run.last_step} of {planned}")
        if not run.record:
            labels.append("has no run.json, so its settings and data are not checked")
        if step and run.is_from_checkpoint(step):
            labels.append(f"validated only from the checkpoint of step {step}")
    if unused := len(arm.runs) - len(pairs):
        labels.append(f"{unused} of its seeds left out, which the control lacks")
    return list(dict.fromkeys(labels))


def _differences(arms: Sequence[Arm]) -> dict[str, list[Any]]:
    experiments = [arm.runs[0].experiment if arm.runs[0].record else None for arm in arms]
    known = list(filter(None, experiments))
    keys = dict.fromkeys(
        key for found in known for key in found if any(other.get(key) != found[key] for other in known)
    )
    return {key: [found and found.get(key) for found in experiments] for key in keys}
