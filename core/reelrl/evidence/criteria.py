"""Define the criteria of a verdict. Each check returns a Finding, or None if it does not apply."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from reelrl.config.load import read_document
from reelrl.evidence import intervals
from reelrl.evidence.intervals import Interval
from reelrl.evidence.recorded import Arm, RecordedRun
from reelrl.runs.folder import ACCURACY

Outcome = Literal["PASS", "FAIL", "INCONCLUSIVE"]
RunAtStep = tuple[RecordedRun, int]


class Criteria(BaseModel):
    """Criteria holds the thresholds that `--criteria FILE` can set. docs/evidence.md explains each one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    format: Annotated[int, Field(ge=1, le=1)] = 1
    band: Annotated[float, Field(gt=0, lt=1)] = 0.05
    floor: float | None = None
    reward_band: PositiveFloat | None = 0.1
    collapse_ratio: Annotated[float, Field(gt=1)] = 2.0
    collapse_steps: PositiveInt = 2
    early_steps: PositiveInt = 5
    mirror: bool | None = None  # by default, checked only for runs that set mirror.url

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_document(path, cls, "band: 0.05")


@dataclass(frozen=True)
class Finding:
    """A Finding is the outcome of one criterion for one arm."""

    criterion: str
    outcome: Outcome
    message: str
    interval: Interval | None = None
    questions_needed: int | None = None

    @property
    def is_fatal(self) -> bool:
        """Return whether the arm fails even if other criteria are inconclusive."""
        return self.outcome == "FAIL" and self.criterion in ("finite", "length")


def check_finite(arm: Arm) -> Finding:
    """Fail if any metric or gradient was NaN or infinite."""
    for run in arm.runs:
        for line in run.metrics:
            # An accuracy is null where a reward gives none.
            bad = [k for k, v in line.items() if (not k.startswith(ACCURACY) if v is None else not math.isfinite(v))]
            if bad or line.get("updates/nonfinite"):
                return Finding(
                    "finite", "FAIL", f"{run.name}: {(bad or ['a gradient'])[0]} is not finite at step {line['step']}"
                )
        if "not finite" in run.record.get("reason", ""):
            return Finding("finite", "FAIL", f"{run.name}: it stopped: {run.record['reason']}")
    return Finding("finite", "PASS", "every value is finite")


def check_length(arm: Arm, criteria: Criteria) -> Finding | None:
    """Fail if the response length stayed above `collapse_ratio` times its early mean for `collapse_steps` steps."""
    curves = {run.name: curve for run in arm.runs if (curve := run.curve("response_length"))}
    for name, curve in curves.items():
        early, streak = fmean(list(curve.values())[: min(criteria.early_steps, max(1, len(curve) // 2))]), 0
        for step, value in curve.items():
            streak = streak + 1 if value > criteria.collapse_ratio * early else 0
            if streak >= criteria.collapse_steps:
                return Finding(
                    "length",
                    "FAIL",
                    f"{name}: the response length blew up, from {early:.0f} tokens to {value:.0f} at step {step}",
                )
    return Finding("length", "PASS", "the response length did not blow up") if curves else None


def check_mirror(arm: Arm, criteria: Criteria) -> Finding | None:
    """Fail if the latest checkpoint has not reached the mirror."""
    checked = [run for run in arm.runs if (run.settings.mirror.url if criteria.mirror is None else criteria.mirror)]
    for run in checked:
        every, finished = run.settings.train.save_freq, run.record.get("status") == "finished"
        due = run.last_step if finished or not every else run.last_step // every * every
        if max(run.mirrored_steps, default=-1) < due:
            return Finding("mirror", "FAIL", f"{run.name}: the checkpoint of step {due} is not mirrored")
    return Finding("mirror", "PASS", "the last checkpoint is mirrored") if checked else None


def check_floor(accuracy: float, criteria: Criteria) -> Finding | None:
    """Fail if the control's accuracy is below `floor`."""
    if criteria.floor is None:
        return None
    return Finding(
        "floor",
        "PASS" if accuracy >= criteria.floor else "FAIL",
        f"accuracy {accuracy:.3f}, against a floor of {criteria.floor:g}",
    )


def check_learned(runs: list[RecordedRun], step: int, criteria: Criteria) -> Finding:
    """Check that the control improved on its step 0, since matching a control that learned nothing proves nothing."""
    if any(0 not in run.validations for run in runs):
        return Finding(
            "learned",
            "INCONCLUSIVE",
            f"The control was not validated at step 0; run `reelrl eval {runs[0].path} eval.checkpoint=start`",
        )
    gain = accuracy_difference([((run, step), (run, 0)) for run in runs])
    if isinstance(gain, str):
        return Finding("learned", "INCONCLUSIVE", gain)
    text = f"From step 0 to {step} the control changed by {gain}"
    if gain.low > 0:
        return Finding("learned", "PASS", text, gain)
    sought = max(gain.mean, criteria.band / 2)
    return _inconclusive(
        "learned", f"{text}, so it did not beat its own start", gain, sought, f" for a gain of {sought:.3f}"
    )


def check_headline(pairs: list[tuple[RecordedRun, RecordedRun]], step: int, criteria: Criteria) -> Finding:
    """Test non-inferiority: the arm's accuracy must be less than `band` below the control's, with 95% confidence."""
    change, band = accuracy_difference([((run, step), (control, step)) for run, control in pairs]), criteria.band
    if isinstance(change, str):
        return Finding("headline", "INCONCLUSIVE", change)
    text = f"at step {step} it differs from the control by {change}"
    distance = min(band, max(abs(change.mean + band), band / 5))
    if change.half_width > band:
        return _inconclusive("headline", f"{text}, which is wider than the band of ±{band:g}", change, distance)
    if change.low >= -band:
        return Finding("headline", "PASS", f"{text}, and loses less than {band:g}", change)
    if change.high < -band:
        return Finding("headline", "FAIL", f"{text}, and loses more than {band:g}", change)
    return _inconclusive("headline", f"{text}, which lies on both sides of -{band:g}", change, distance)


def check_reward(pairs: list[tuple[RecordedRun, RecordedRun]], step: int, criteria: Criteria) -> Finding | None:
    """Compare the arm's training reward with the control's over the second half of the steps, paired by step."""
    curves = [(run.curve("reward/mean"), control.curve("reward/mean")) for run, control in pairs]
    gaps = [
        {str(s): own[s] - base[s] for s in own.keys() & base.keys() if step / 2 < s <= step} for own, base in curves
    ]
    if (band := criteria.reward_band) is None or not all(gaps):
        return None
    change = intervals.paired(gaps, extreme=band)
    outcome: Outcome = "PASS" if change.mean >= -band else "FAIL" if change.high < -band else "INCONCLUSIVE"
    return Finding(
        "reward",
        outcome,
        f"in the later steps its reward differs by {change}, where a loss of {band:g} is allowed",
        change,
    )


def _inconclusive(criterion: str, text: str, interval: Interval, distance: float, case: str = "") -> Finding:
    """Return an inconclusive finding that says how many questions, or that more seeds, would decide it."""
    needed = interval.questions_to_resolve(distance)
    if interval.limited_by_seeds:
        return Finding(
            criterion,
            "INCONCLUSIVE",
            f"{text}. The seeds differ more than the questions do, so it takes more seeds",
            interval,
        )
    remedy = f"About {needed:,} questions would decide it{case}, in place of {interval.questions:,}"
    return Finding(criterion, "INCONCLUSIVE", f"{text}. {remedy}", interval, needed)


def accuracy_difference(pairs: list[tuple[RunAtStep, RunAtStep]]) -> Interval | str:
    """Return the interval of the first accuracy minus the second over all pairs, or why they can't be compared."""
    differences, means, counts = [], [], []
    for (run, step), (other, other_step) in pairs:
        data, other_data = (r.experiment.get("digest of data.val") for r in (run, other))
        if data and other_data and data != other_data:
            return f"{run.name} and {other.name} were validated on different data; give both the same data.val"
        first, second = run.scores(step), other.scores(other_step)
        if not first or not second or not (first.count and second.count):
            return f"{run.name} or {other.name} does not record its accuracy and number of questions; validate it again"
        means.append((first.mean, second.mean))
        counts.append(min(first.count, second.count))
        ours, theirs = first.by_question or {}, second.by_question or {}
        differences.append({f"{data}/{key}": ours[key] - theirs[key] for key in ours.keys() & theirs.keys()})
    if all(differences):
        return intervals.paired(differences)
    return intervals.unpaired(fmean(mean for mean, _ in means), fmean(mean for _, mean in means), min(counts))
