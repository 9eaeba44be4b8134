"""Rows that can't be used as they are: replace them, count them, and stop when there are too many."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from reelrl.config.schema import DataSettings
from reelrl.data.stream import Order
from reelrl.errors import InputError
from reelrl.runs.folder import Metrics
from reelrl.types import Batch, Question, Skip, StopReason

SMALLEST_SAMPLE = 32  # a step of fewer draws is judged as one of this many, or bad luck would stop the run
LOGGED_ROWS = 5  # the trajectories have them all
_EPISODE_METRICS = {action: f"guard/{action}" for action in ("lowered", "shrunk", "left_out")}
_EPISODE_METRICS |= {action: f"clips/{action}" for action in ("recovered", "unreadable")}
_ENDINGS = {StopReason.CONTEXT: "guard/stopped", StopReason.TIMEOUT: "env/timeouts", StopReason.ERROR: "env/errors"}
log = logging.getLogger(__name__)


def draw(batch: Batch, stream: Order, count: int, make: Callable[[list[Question]], Batch], data: DataSettings) -> None:
    """Add `count` usable questions. All ranks learn of each skip, and so all take the same next rows in its place."""
    while count:
        made = make(stream.take(count))
        batch.add(made)
        count = len(made.skips)
        check_skips(batch.skips, batch.questions, data, SMALLEST_SAMPLE)


def check_skips(skips: list[Skip], rows: int, data: DataSettings, least_rows: int = 0) -> None:
    if len(skips) > data.max_skip_rate * max(rows, least_rows):
        raise InputError(
            f"{len(skips)} of {rows} rows were skipped, which is over data.max_skip_rate. First {skips[0].reason}"
        )


@dataclass
class Incidents:
    """What did not go as planned in a step, or in a validation."""

    skips: list[Skip] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    lines: list[str] = field(default_factory=list)
    has_environment: bool = False

    def add(self, batch: Batch) -> "Incidents":
        self.skips += batch.skips
        for group in batch.groups:
            self.has_environment |= group.is_observed
            self.counts.update({f"rows/{note.action}" for note in group.notes})
            self.lines += [f"{note.action} {group.question.origin}: {note.reason}" for note in group.notes]
            for episode in group.episodes:
                self.counts.update(_EPISODE_METRICS.get(note.action, "env/replayed") for note in episode.notes)
                if ending := _ENDINGS.get(episode.stop_reason):
                    self.counts[ending] += 1
                    self.lines += [f"{group.question.origin}: {episode.reward.error}"] * ending.startswith("env/")
        return self

    def report(self, prefix: str = "") -> Metrics:
        """Log the first rows, and return the counts."""
        lines = list(dict.fromkeys([f"skipped {skip.reason}" for skip in self.skips] + self.lines))
        for line in lines[:LOGGED_ROWS]:
            log.warning(line)
        if len(lines) > LOGGED_ROWS:
            log.warning(f"and {len(lines) - LOGGED_ROWS} more such rows, which the trajectories list")
        names = ["rows/shrunk", "rows/recovered", "guard/stopped", *_EPISODE_METRICS.values()]
        names += ["env/timeouts", "env/errors", "env/replayed"] * self.has_environment
        counts = {"rows/skipped": len(self.skips)} | {name: self.counts[name] for name in names}
        return {prefix + name: number for name, number in counts.items()}
