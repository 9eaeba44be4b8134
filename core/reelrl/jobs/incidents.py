"""Replace rows that can't be used, count what went wrong, and stop the run when too much does."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from reelrl.config.schema import DataSettings
from reelrl.data.stream import DataSampler
from reelrl.data.tasks import task_folder
from reelrl.distributed.ranks import Ranks
from reelrl.envs.openenv.seeds import SOURCE
from reelrl.errors import InputError, ReelError
from reelrl.rollout.scheduler import OnReward
from reelrl.runs.folder import Metrics
from reelrl.types import Question, Reward, RolloutBatch, Skip, StopReason

SMALLEST_SAMPLE = 32  # a step of fewer draws is judged as one of this many, or bad luck would stop the run
LOGGED_ROWS = 5  # the trajectories have them all
_EPISODE_METRICS = {action: f"guard/{action}" for action in ("lowered", "shrunk", "left_out")}
_EPISODE_METRICS |= {action: f"clips/{action}" for action in ("recovered", "unreadable")}
_ENDINGS = {StopReason.CONTEXT: "guard/stopped", StopReason.TIMEOUT: "env/timeouts", StopReason.ERROR: "env/errors"}
log = logging.getLogger(__name__)


def draw_usable(
    rollouts: RolloutBatch,
    data: DataSampler,
    ranks: Ranks,
    count: int,
    make: Callable[[list[Question]], RolloutBatch],
    limits: DataSettings,
) -> RolloutBatch:
    """Add `count` usable questions. All ranks learn of each skip, and so all take the same next rows in its place."""
    while count:
        made = make(ranks.run_on_each(partial(data.take, count)))
        rollouts, count = rollouts + made, len(made.skips)
        check_skips(rollouts.skips, len(rollouts.questions), limits, SMALLEST_SAMPLE)
    return rollouts


def check_error_rate(rewards: Sequence[tuple[Question, Reward]], limit: float, total: int | None = None) -> None:
    """Stop the run if more than `reward.max_error_rate` of the rewards, or of a `total` to come, have failed."""
    failed, total = [(question, reward) for question, reward in rewards if reward.error], total or len(rewards)
    if len(failed) > limit * total:
        question, reward = failed[0]
        is_environment = question.source == SOURCE or str(reward.error).startswith("env.function")
        culprit = "task or its sandbox" if task_folder(question) else "environment" if is_environment else "reward"
        raise ReelError(
            f"{len(failed)} of {total} rewards failed, first for {question.origin} ({reward.error}); "
            f"fix the {culprit}, or raise reward.max_error_rate"
        )


def stop_early(limit: float, total: int) -> OnReward:
    """Return a callback that stops the run once so many of `total` rewards have failed that the rest can't matter."""
    failed: list[tuple[Question, Reward]] = []

    def on_reward(question: Question, reward: Reward) -> None:
        if reward.error:
            failed.append((question, reward))
            check_error_rate(failed, limit, total)

    return on_reward


def check_skips(skips: Sequence[Skip], rows: int, data: DataSettings, least_rows: int = 0) -> None:
    """Stop the run if more than `data.max_skip_rate` of the rows were skipped."""
    if len(skips) > data.max_skip_rate * max(rows, least_rows):
        raise InputError(
            f"{len(skips)} of {rows} rows were skipped, which is over data.max_skip_rate. First {skips[0].reason}"
        )


@dataclass
class Incidents:
    """Incidents counts what did not go as planned in a step or a validation."""

    skips: list[Skip] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    lines: list[str] = field(default_factory=list)
    has_environment: bool = False

    def add(self, batch: RolloutBatch) -> "Incidents":
        self.skips += batch.skips
        for group in batch.groups:
            self.has_environment |= group.from_env or bool(task_folder(group.question))
            self.counts.update({f"rows/{event.action}" for event in group.events})
            self.lines += [f"{event.action} {group.question.origin}: {event.reason}" for event in group.events]
            for episode in group.episodes:
                self.counts.update(_EPISODE_METRICS.get(event.action, "env/replayed") for event in episode.events)
                if ending := _ENDINGS.get(episode.stop_reason):
                    self.counts[ending] += 1
                    self.has_environment |= ending.startswith("env/")
                    if ending.startswith("env/") and episode.reward.error:
                        self.lines.append(f"{group.question.origin}: {episode.reward.error}")
        return self

    def report(self, prefix: str = "") -> Metrics:
        """Log the first rows, and return the counts."""
        lines = list(dict.fromkeys([f"skipped {skip.reason}" for skip in self.skips] + self.lines))
        for line in lines[:LOGGED_ROWS]:
            log.warning(line)
        if len(lines) > LOGGED_ROWS:
            log.warning(f"and {len(lines) - LOGGED_ROWS} more such rows, which the trajectories list")
        names = ["rows/shrunk", "rows/truncated", "rows/recovered", "guard/stopped", *_EPISODE_METRICS.values()]
        names += ["env/timeouts", "env/errors", "env/replayed"] * self.has_environment
        counts = {"rows/skipped": len(self.skips)} | {name: self.counts[name] for name in names}
        return {prefix + name: number for name, number in counts.items()}
