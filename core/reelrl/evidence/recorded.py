"""A run as its folder tells of it, finished or not. Only `metrics.jsonl` has to be there."""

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
from reelrl.config.schema import OPERATIONAL
from reelrl.errors import InputError, brief
from reelrl.files import read_json
from reelrl.runs.folder import ACCURACY, MIRRORED, VALIDATED, Metrics, RunFolder, has_trained, trajectory_file


@dataclass(frozen=True)
class Scores:
    """One validation."""

    mean: float
    count: int | None
    by_question: dict[str, float] | None


class Recorded:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.resolve().name
        self._scores: dict[int, Scores | None] = {}
        if path.is_file():
            raise InputError(f"{path} is a file; give the run's folder")
        self.record = read_json(path / "run.json") if (path / "run.json").exists() else {}
        self.metrics: list[Metrics] = RunFolder(path).metrics()
        for line in self.metrics:
            if not (isinstance(line, dict) and isinstance(line.get("step"), int)) or not all(
                isinstance(value, int | float | None) for value in line.values()
            ):
                raise InputError(f"{path / 'metrics.jsonl'} has a line that is not a step with numbers; remove it")
        try:
            self.settings = Settings.model_validate(self.record.get("settings", {}))
        except ValidationError as error:
            raise InputError(f"{path / 'run.json'} has settings that this reelrl can't read; upgrade it") from error

    @property
    def last_step(self) -> int:
        """That it trained."""
        return max((line["step"] for line in self.metrics if has_trained(line)), default=0)

    @property
    def why_empty(self) -> str:
        return f"{self.path} {'has no metrics.jsonl with a step in it' if self.path.exists() else 'does not exist'}"

    @property
    def command(self) -> str:
        """As it reached the trainer, with a launch command's variables resolved."""
        return shlex.join(["reelrl", *self.record["command"][1:]]) if self.record.get("command") else ""

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """The settings that define it, and the digests of what it read."""
        own = {k: v for k, v in flat_settings(self.settings).items() if OPERATIONAL not in FIELDS[k].metadata}
        return own | {f"digest of {key}": value[:12] for key, value in self.record.get("digests", {}).items()}

    @property
    def mirrored_steps(self) -> list[int]:
        return read_json(self.path / MIRRORED).get("steps", []) if (self.path / MIRRORED).exists() else []

    def curve(self, key: str) -> dict[int, float]:
        return {line["step"]: line[key] for line in self.metrics if line.get(key) is not None}

    @cached_property
    def validations(self) -> dict[int, Path | None]:
        """By step, the file of trajectories if there is one. Those of `reelrl eval` stand in where the run has none."""
        files = sorted(self.path.glob("eval/step_*.jsonl"), key=lambda path: path.stat().st_mtime)
        found: dict[int, Path | None] = {int(m[1]): p for p in files if (m := re.match(r"step_(\d+)", p.name))}
        for step in self.curve(ACCURACY):
            found[step] = path if (path := self.path / trajectory_file("val", step)).exists() else None
        return dict(sorted(found.items()))

    def is_from_checkpoint(self, step: int) -> bool:
        """Whether that validation was made afterwards, and not by the run as it trained."""
        return step > 0 and not any(
            line["step"] == step and ACCURACY in line and has_trained(line) for line in self.metrics
        )

    def scores(self, step: int) -> Scores | None:
        if step not in self._scores:
            self._scores[step] = self._read_scores(step)
        return self._scores[step]

    def _read_scores(self, step: int) -> Scores | None:
        found, lines, count = defaultdict(list), 0, self.curve(VALIDATED).get(step)
        for line in trajectories(path) if (path := self.validations[step]) else ():
            lines += line.get("episodes") != []  # which a skipped row has
            if line.get("accuracy") is not None:
                found[f"{line.get('source')}/{line.get('id')}"].append(line["accuracy"])
        if path and step in self.curve(ACCURACY) and lines < (count or 0):
            raise InputError(f"{path} has {lines:,} of that validation's {count:,} questions; copy the file again")
        if by_question := {key: fmean(values) for key, values in found.items()}:
            return Scores(fmean(by_question.values()), len(by_question), by_question)
        mean = self.curve(ACCURACY).get(step)
        return None if mean is None else Scores(mean, int(count) if count else None, None)


def trajectories(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield dict(json.loads(line))
            except (ValueError, TypeError) as error:
                raise InputError(f"{path} line {number} is damaged ({brief(error)}); copy the file again") from error


@dataclass(frozen=True)
class Arm:
    """Runs that differ only in their seed, and perhaps in the data that was drawn for it."""

    name: str
    runs: list[Recorded]


def read_arms(paths: Sequence[Path]) -> list[Arm]:
    """The first is the control."""
    runs, arms = list(map(Recorded, paths)), list[Arm]()
    if not runs[0].metrics:
        inside = "".join(f", such as {path.parent}" for path in sorted(paths[0].glob("*/metrics.jsonl"))[:1])
        raise InputError(f"{runs[0].why_empty}; give the control's run folder first{inside}")
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("a run is named twice; name each once")
    for run in runs:
        if arm := next((arm for arm in arms if all(_is_other_seed(run, other) for other in arm.runs)), None):
            arm.runs.append(run)
        else:
            arms.append(Arm(str(run.path) if any(arm.name == run.name for arm in arms) else run.name, [run]))
    return arms


def _is_other_seed(run: Recorded, other: Recorded) -> bool:
    differing = {
        key for key in run.experiment | other.experiment if run.experiment.get(key) != other.experiment.get(key)
    }
    free = {"digest of data.train", "digest of data.val", "digest of source"}
    return bool(run.metrics and other.metrics) and differing - free == {"train.seed"}
