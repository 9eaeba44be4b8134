"""Average a run's metrics over its recent steps, and compare those with its first steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from reelrl.config import Settings
from reelrl.evidence.criteria import clear_change
from reelrl.runs.folder import ACCURACY, Metrics, has_trained

WINDOW = 10  # steps
MIN_GROUPS = 16  # a share of fewer groups says little, unless the whole run has no more


@dataclass(frozen=True)
class Trend:
    """A Trend holds a metric's mean early and late in a run. `change` is 0 if they differ only by noise."""

    before: float
    after: float
    change: float

    def __str__(self) -> str:
        return f"from {self.before:.2f} to {self.after:.2f}"


class MetricHistory:
    """A MetricHistory holds a run's settings and its lines of metrics, of which any key may be missing."""

    def __init__(self, settings: Settings, metrics: Sequence[Metrics]) -> None:
        self.settings, self._metrics = settings, metrics
        self._by_step: dict[int, Any] = {line["step"]: line for line in metrics}
        self.steps = [line["step"] for line in metrics if has_trained(line)]
        self.recent = [self._by_step[step] for step in self.steps[-WINDOW:]]
        self.validations = [line for line in metrics if _is_number(line.get(ACCURACY))]
        half = min(WINDOW, len(self.steps) // 2)
        self.early, self.late = self.steps[:half], self.steps[len(self.steps) - half :]

    @property
    def span(self) -> str:
        """Name the recent steps, for a message."""
        first, last = self.recent[0]["step"], self.recent[-1]["step"]
        return f"step {last}" if first == last else f"steps {first} to {last}"

    @property
    def has_enough_groups(self) -> bool:
        train = self.settings.train
        return self.total("groups/sampled") >= min(MIN_GROUPS, train.prompts_per_step * min(WINDOW, train.last_step))

    def curve(self, key: str) -> dict[int, float]:
        """Return one metric by step, for the steps at which it is a finite number."""
        return {line["step"]: line[key] for line in self._metrics if _is_number(line.get(key))}

    def values(self, key: str) -> list[float]:
        """Return a metric's values in the recent steps."""
        return [line[key] for line in self.recent if _is_number(line.get(key))]

    def total(self, key: str) -> float:
        return sum(self.values(key))

    def mean(self, key: str) -> float | None:
        return fmean(values) if (values := self.values(key)) else None

    def trend(self, key: str, before: Sequence[int] = (), after: Sequence[int] = ()) -> Trend | None:
        """Compare a metric in two sets of steps, by default the first and the last, if each has it twice."""
        before, after = before or self.early, after or self.late
        curve = {step: value for step in (*before, *after) if _is_number(value := self._by_step[step].get(key))}
        old, new = ([curve[step] for step in steps if step in curve] for steps in (before, after))
        if min(len(old), len(new)) < 2:
            return None
        return Trend(fmean(old), fmean(new), clear_change(curve, before, after))

    @property
    def accuracy(self) -> float | None:
        """Return the accuracy of the recent training episodes or, in a run that lacks it, of the last validation."""
        if (accuracy := self.mean("reward/accuracy")) is not None:
            return accuracy
        return self.validations[-1][ACCURACY] if self.validations else None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
