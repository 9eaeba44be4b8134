"""Define the criteria of a verdict. Each check returns a Finding, or None if it does not apply."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import fmean, pvariance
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
    """Criteria holds the thresholds that `--criteria FILE` can set. docs/releases.md explains each one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    format: Annotated[int, Field(ge=1, le=1)] = 1
    band: Annotated[float, Field(gt=0, lt=1)] = 0.05
    floor: float | None = None
    reward_band: PositiveFloat | None = 0.1
    collapse_ratio: Annotated[float, Field(gt=1)] = 2.0
    collapse_steps: PositiveInt = 2
    early_steps: PositiveInt = 5
    cut_rise: Annotated[float, Field(gt=0, le=1)] = 0.2
    reward_drop: PositiveFloat = 0.1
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
    """Fail if the responses grew to over `collapse_ratio` times their early length, and not because of learning."""
    runs = [run for run in arm.runs if run.curve("response_length")]
    for run in runs:
        if problem := runaway_length(run.curve, criteria, partial(_accuracy_rose, run)):
            return Finding("length", "FAIL", f"{run.name}: the response length blew up, {problem}")
    return Finding("length", "PASS", "the response length did not blow up") if runs else None


def runaway_length(
    curve: Callable[[str], dict[int, float]], criteria: Criteria, accuracy_rose: Callable[[], bool]
) -> str | None:
    """Describe the first stretch of steps with long responses that shows a sign of harm, or no gain."""
    length, cut, reward = (curve(key) for key in ("response_length", "response_cut", "reward/mean"))
    steps, window = list(length), criteria.early_steps
    early = steps[: min(window, max(1, len(steps) // 2))]
    early_length, early_cut = fmean(length[step] for step in early), fmean(cut.get(step, 0) for step in early)
    for stretch in _streaks({step: length[step] > criteria.collapse_ratio * early_length for step in steps}, criteria):
        before = steps[: steps.index(stretch[0])][-window:] or early
        end = stretch[-max(window, len(stretch) // 2) :]
        gain = clear_change(reward, early, end)
        is_sudden = length[stretch[0]] > criteria.collapse_ratio * fmean(length[step] for step in before)
        step = stretch[-1]
        if cut_off := _streaks({at: cut.get(at, 0) > early_cut + criteria.cut_rise for at in stretch}, criteria):
            step = cut_off[0][criteria.collapse_steps - 1]
            sign = f"{cut[step]:.0%} of the responses were cut off"
        elif (drop := -min(gain, clear_change(reward, before, end))) > criteria.reward_drop:
            sign = f"the reward fell by {drop:.2f}"
        elif gain <= 0 and (is_sudden or not accuracy_rose()):
            sign = "the reward did not rise"
        else:
            continue
        return f"from {early_length:.0f} tokens to {length[step]:.0f} at step {step}, and {sign}"
    return None


def _streaks(holds: dict[int, bool], criteria: Criteria) -> list[list[int]]:
    """Return each series of at least `collapse_steps` consecutive steps at which a condition holds."""
    series = (list(steps) for is_true, steps in groupby(holds, holds.__getitem__) if is_true)
    return [steps for steps in series if len(steps) >= criteria.collapse_steps]


def clear_change(curve: dict[int, float], before: Sequence[int], after: Sequence[int]) -> float:
    """Return how a metric's mean changed between two sets of steps, or 0 if by less than two standard errors."""
    old, new = (
        [curve[step] for step in steps if math.isfinite(curve.get(step, math.nan))] for steps in (before, after)
    )
    if not old or not new:
        return 0.0
    change, error = fmean(new) - fmean(old), math.sqrt(pvariance(old) / len(old) + pvariance(new) / len(new))
    return change if abs(change) > 2 * error and not math.isclose(fmean(new), fmean(old)) else 0.0


def _accuracy_rose(run: RecordedRun) -> bool:
    first, last = (run.scores(pick(run.validations)) if run.validations else None for pick in (min, max))
    return bool(first and last and last.mean > first.mean)


def check_mirror(arm: Arm, criteria: Criteria) -> Finding | None:
    """Fail if the latest checkpoint has not reached the mirror."""
    checked = [run for run in arm.runs if (run.settings.mirror.url if criteria.mirror is None else criteria.mirror)]
    for run in checked:
        every, finished = run.settings.train.save_freq, run.status == "finished"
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
    if gain.high <= 0 and gain.mean < 0:  # more questions would not turn this into a gain
        remedy = "check the reward, and lower train.lr"
        return Finding("learned", "INCONCLUSIVE", f"{text}, so it did not beat its own start, and fell; {remedy}", gain)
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
