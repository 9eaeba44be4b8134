"""Give the loop each step's rollouts, sampled when the step asks for them."""

from pathlib import Path
from time import perf_counter

from reelrl.data.stream import DataSampler
from reelrl.jobs.algorithm import Algorithm
from reelrl.jobs.resume import Start
from reelrl.runs.folder import Metrics
from reelrl.types import RolloutBatch


class RolloutSource:
    """With this source, sampling and the update take turns. SampleAhead extends it to overlap them.

    All ranks call each method together.
    """

    def __init__(self, algorithm: Algorithm, data: DataSampler) -> None:
        self._algorithm, self._data = algorithm, data
        self.position = data.position  # in the data, after the rollouts that `take` last returned
        self._started = self._taken = self._updated = 0.0

    def restore(self, start: Start) -> None:
        """Go on from the place in the data at which the run starts."""
        self._data.seek(start.progress.position)

    def take(self, step: int) -> RolloutBatch:
        """Begin the step, and return its rollouts."""
        self._started = perf_counter()
        rollouts, self.position = self._rollouts_for(step)
        self._taken = perf_counter()
        return rollouts

    def _rollouts_for(self, step: int) -> tuple[RolloutBatch, dict[str, int]]:
        return self._algorithm.collect(self._data, step), self._data.position

    def end_step(self) -> None:
        """End the step after its update. The engine is then idle, and so free for a validation."""
        self._updated = perf_counter()

    def step_metrics(self) -> Metrics:
        """Return the times of the step that has just ended."""
        return {
            "time/rollout_s": self._taken - self._started,
            "time/update_s": self._updated - self._taken,
            "time/step_s": perf_counter() - self._started,
        }

    def stop(self) -> None:
        """Drop any sampling that is under way, so that the run can be saved."""

    def save(self, folder: Path, step: int) -> list[Path]:
        """Write this rank's files for the checkpoint after this step, and return them."""
        return []
