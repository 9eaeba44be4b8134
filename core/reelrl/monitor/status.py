"""Sum up a run for `reelrl status` and `reelrl watch`: its state, its progress, where its time goes, and findings."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import ValidationError

from reelrl.config import Settings
from reelrl.config.load import read_yaml
from reelrl.errors import InputError
from reelrl.evidence.recorded import RecordedRun
from reelrl.monitor.findings import HealthFinding, diagnose
from reelrl.monitor.history import MetricHistory

STATES = ("running", "finished", "failed", "interrupted", "dead")
MAX_NOTES = 3


@dataclass(frozen=True)
class RunStatus:
    """A RunStatus is what is known of a run at one moment. Its fields are the keys of `status --json`."""

    state: str
    reason: str | None  # why it failed or stopped
    step: int
    steps: int
    eta_s: float | None
    step_s: float | None
    phase: str | None  # the one of `phases_s` that takes longest
    phases_s: dict[str, float]  # for each recent step, with the validations spread over the steps between them
    findings: list[HealthFinding]
    notes: list[str]  # on files that are missing or damaged
    is_judged: bool  # false for SFT, and until enough groups have been sampled

    @property
    def all_clear(self) -> str:
        """Return what to say in place of findings."""
        return "No findings." if self.is_judged else "No findings; they need the rewards of some RL steps."

    @property
    def progress(self) -> str:
        left = f", about {duration(self.eta_s)} left" if self.state == "running" and self.eta_s is not None else ""
        return f"step {self.step:,} of {self.steps:,}{left}"

    @property
    def timing(self) -> str:
        """Say how long a step takes, and its phases from the longest to the shortest."""
        if self.step_s is None:
            return ""
        phases = sorted(self.phases_s.items(), key=lambda phase: -phase[1])
        return f"{duration(self.step_s)} a step: " + ", ".join(f"{name} {duration(s)}" for name, s in phases)


def open_run(path: Path) -> RecordedRun:
    """Read a run that may be half written, or raise an InputError if the folder holds none."""
    run = RecordedRun(path, skip_damaged=True)
    if not (run.record or run.metrics or run.has_trainer):
        inside = "".join(f", such as {found.parent}" for found in sorted(path.glob("*/run.json"))[:1])
        raise InputError(f"{path} {'holds no run' if path.exists() else 'does not exist'}; give a run's folder{inside}")
    if not run.record and run.metrics:
        run.damage.append("run.json is missing or damaged, so the state is a guess")
        with suppress(InputError, OSError, ValidationError):
            run.settings = Settings.model_validate(read_yaml(path / "config.yaml"))
    return run


def read_status(run: RecordedRun) -> RunStatus:
    """Return the run's status. Its times are the means of the recent steps."""
    history, train = MetricHistory(run.settings, run.metrics), run.settings.train
    guess = "running" if run.has_trainer else "finished" if run.last_step >= train.last_step else "dead"
    state, notes = run.status if run.status in STATES else guess, run.damage[:MAX_NOTES]
    if state == "finished" and run.last_step < train.last_step:
        notes.append(f"metrics.jsonl lacks the steps after {run.last_step}")
    phases = {name: s for name in ("rollout", "update") if (s := history.mean(f"time/{name}_s")) is not None}
    validations = list(history.curve("time/val_s").values())[-3:] if train.test_freq else []
    step_s, eta_s = history.mean("time/step_s"), 0.0 if state == "finished" else None
    if step_s is not None and state == "running":
        eta_s = _time_left(run, step_s, fmean(validations) if validations else 0)
    if step_s is not None and validations:
        phases["validation"] = fmean(validations) / min(train.test_freq, train.last_step)
        step_s += phases["validation"]
    return RunStatus(
        state=str(state),
        reason=run.record.get("reason"),
        step=run.last_step,
        steps=train.last_step,
        eta_s=eta_s,
        step_s=step_s,
        phase=max(phases, key=phases.__getitem__, default=None),
        phases_s=phases,
        findings=diagnose(run.settings, run.metrics),
        notes=notes,
        is_judged=history.has_enough_groups and bool(history.recent),
    )


def _time_left(run: RecordedRun, step_s: float, validation_s: float) -> float:
    """Add up the steps and validations to come, less the time that the current step has had."""
    last, frequency = run.settings.train.last_step, run.settings.train.test_freq
    if (steps := last - run.last_step) <= 0:
        return 0.0
    validations = (last - 1) // frequency - run.last_step // frequency + 1 if frequency else 0
    spent = min(step_s, max(0, time.time() - run.folder.metrics_stamp()[1] / 1e9))
    return steps * step_s + validations * validation_s - spent


def duration(seconds: float) -> str:
    """Write a time in the largest unit of which it has at least two."""
    size, unit = next(((s, u) for s, u in ((86400, "days"), (3600, "h"), (60, "min")) if seconds >= 2 * s), (1, "s"))
    return f"{seconds / size:.{0 if seconds / size >= 10 else 1}f} {unit}"
