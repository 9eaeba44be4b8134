"""Read run folders for analysis, and group them into the arms of an experiment."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import ValidationError

from reelrl.config import Settings
from reelrl.config.load import FIELDS, flat_settings
from reelrl.config.masked import remember_recorded_secrets
from reelrl.config.moved_run import follow_moved_run
from reelrl.config.schema import OPERATIONAL
from reelrl.errors import InputError, brief
from reelrl.files import read_json
from reelrl.masking import mask_options
from reelrl.runs.folder import ACCURACY, MIRRORED, VALIDATED, Metrics, RunFolder, has_trained
from reelrl.runs.liveness import probing_trainer


@dataclass(frozen=True)
class ValidationScores:
    """ValidationScores holds one validation's mean accuracy and, if its trajectories exist, each question's."""

    mean: float
    count: int | None
    by_question: dict[str, float] | None


class RecordedRun:
    """A RecordedRun is a read-only view of a run folder, finished or not. Only `metrics.jsonl` is required."""

    def __init__(self, path: Path, skip_damaged: bool = False) -> None:
        """Read the run. With `skip_damaged`, a damaged record or line is left out and listed in `damage`."""
        self.path, self.name = path, path.resolve().name
        self.folder, self.damage = RunFolder(path), list[str]()
        remember_recorded_secrets(path / "run.json")  # so that no report of an older run shows them
        self._scores: dict[int, ValidationScores | None] = {}
        if path.is_file():
            raise InputError(f"{path} is a file; give the run's folder")
        with probing_trainer(path) as self.has_trainer:  # first, or a run that just finished would seem dead
            self.record = self._read_record(skip_damaged)
        status = self.record.get("status")
        self.status: str | None = "dead" if status == "running" and not self.has_trainer else status
        self.metrics: list[Metrics] = []
        for number, line in enumerate(self.folder.metrics(skip_damaged), 1):
            if _is_step(line):
                self.metrics.append(line)
            elif skip_damaged:
                self.damage.append(f"metrics.jsonl line {number} is damaged, and is left out")
            else:
                raise InputError(f"{path / 'metrics.jsonl'} has a line that is not a step with numbers; remove it")
        try:
            settings = Settings.model_validate(self.record.get("settings", {}))
        except ValidationError as error:
            raise InputError(f"{path / 'run.json'} has settings that this reelrl can't read; upgrade it") from error
        self.settings = follow_moved_run(settings, path / "config.yaml") if self.record else settings

    def _read_record(self, skip_damaged: bool) -> dict[str, Any]:
        try:
            return read_json(self.path / "run.json") if (self.path / "run.json").exists() else {}
        except InputError as error:
            if skip_damaged and isinstance(error.__cause__, ValueError):  # but a newer format is still refused
                return {}
            raise

    @property
    def last_step(self) -> int:
        """Return the last training step, or 0 if there is none."""
        return max((line["step"] for line in self.metrics if has_trained(line)), default=0)

    @property
    def why_empty(self) -> str:
        """Explain why the run has no metrics."""
        return f"{self.path} {'has no metrics.jsonl with a step in it' if self.path.exists() else 'does not exist'}"

    @property
    def command(self) -> str:
        """Return the command line that the trainer received, with a launch script's variables resolved."""
        return shlex.join(["reelrl", *mask_options(words[1:])]) if (words := self.record.get("command")) else ""

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """Return the settings that define the experiment, and the digests of its model, data and source."""
        own = {k: v for k, v in flat_settings(self.settings).items() if OPERATIONAL not in FIELDS[k].metadata}
        return own | {f"digest of {key}": value[:12] for key, value in self.record.get("digests", {}).items()}

    @property
    def mirrored_steps(self) -> list[int]:
        return read_json(self.path / MIRRORED).get("steps", []) if (self.path / MIRRORED).exists() else []

    def curve(self, key: str) -> dict[int, float]:
        """Return one metric by step, for the steps that have it."""
        return {line["step"]: line[key] for line in self.metrics if line.get(key) is not None}

    @cached_property
    def validations(self) -> dict[int, Path | None]:
        """Map each validated step to its trajectory file, or to None if that is missing.

        Results of `reelrl eval` count for the steps that the run did not validate itself.
        """
        files = sorted(self.path.glob("eval/step_*.jsonl"), key=lambda path: path.stat().st_mtime)
        found: dict[int, Path | None] = {int(m[1]): p for p in files if (m := re.match(r"step_(\d+)", p.name))}
        for step in self.curve(ACCURACY):
            found[step] = path if (path := self.folder.trajectory_path("val", step)).exists() else None
        return dict(sorted(found.items()))

    def is_from_checkpoint(self, step: int) -> bool:
        """Return whether this step was validated afterwards from a checkpoint, rather than during training."""
        return step > 0 and not any(
            line["step"] == step and ACCURACY in line and has_trained(line) for line in self.metrics
        )

    def scores(self, step: int) -> ValidationScores | None:
        """Return the scores of a step in `validations`, or None if it recorded no accuracy."""
        if step not in self._scores:
            self._scores[step] = self._read_scores(step)
        return self._scores[step]

    def _read_scores(self, step: int) -> ValidationScores | None:
        found, lines, count = defaultdict(list), 0, self.curve(VALIDATED).get(step)
        for line in read_trajectories(path) if (path := self.validations[step]) else ():
            lines += line.get("episodes") != []  # a skipped row has an empty list
            if line.get("accuracy") is not None:
                found[f"{line.get('source')}/{line.get('id')}"].append(line["accuracy"])
        if path and step in self.curve(ACCURACY) and lines < (count or 0):
            raise InputError(f"{path} has {lines:,} of that validation's {count:,} questions; copy the file again")
        if by_question := {key: fmean(values) for key, values in found.items()}:
            return ValidationScores(fmean(by_question.values()), len(by_question), by_question)
        mean = self.curve(ACCURACY).get(step)
        return None if mean is None else ValidationScores(mean, int(count) if count else None, None)


def _is_step(line: Any) -> bool:
    has_step = isinstance(line, dict) and isinstance(line.get("step"), int)
    return has_step and all(isinstance(value, int | float | None) for value in line.values())


def read_trajectories(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the parsed lines of a trajectory file."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield dict(json.loads(line))
            except (ValueError, TypeError) as error:
                raise InputError(f"{path} line {number} is damaged ({brief(error)}); copy the file again") from error


@dataclass(frozen=True)
class Arm:
    """An Arm is one configuration in an experiment: runs that differ only in their seed and the data drawn for it."""

    name: str
    runs: list[RecordedRun]


def read_arms(paths: Sequence[Path]) -> list[Arm]:
    """Read run folders and group them into arms. The first arm is the control."""
    runs, arms = list(map(RecordedRun, paths)), list[Arm]()
    if not runs[0].metrics:
        inside = "".join(f", such as {path.parent}" for path in sorted(paths[0].glob("*/metrics.jsonl"))[:1])
        raise InputError(f"{runs[0].why_empty}; give the control's run folder first{inside}")
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("a run is named twice; name each once")
    for run in runs:
        if arm := next((arm for arm in arms if all(_differs_only_in_seed(run, other) for other in arm.runs)), None):
            arm.runs.append(run)
        else:
            arms.append(Arm(str(run.path) if any(arm.name == run.name for arm in arms) else run.name, [run]))
    return arms


def _differs_only_in_seed(run: RecordedRun, other: RecordedRun) -> bool:
    differing = {
        key for key in run.experiment | other.experiment if run.experiment.get(key) != other.experiment.get(key)
    }
    free = {"digest of data.train", "digest of data.val", "digest of source"}
    return bool(run.metrics and other.metrics) and differing - free == {"train.seed"}
