"""Sample on a background thread while the trainer trains, `rollout.lag` steps ahead of it.

Step `s` always trains on rollouts from the weights after step `max(0, s - 1 - lag)`, so timing can't change a result.
With a lag of 1, where each column is one step of the loop:

    trainer   update 1        update 2        update 3
    engine    rollouts 2      rollouts 3      rollouts 4
              from weights 0  from weights 1  from weights 2
"""

import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import torch

from reelrl.data.stream import DataSampler
from reelrl.distributed.initialize import second_world
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import WeightUpdate
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.jobs.resume import Start
from reelrl.jobs.rl import RLAlgorithm
from reelrl.jobs.rollout_source import RolloutSource
from reelrl.jobs.saved_rollouts import (
    EngineVersion,
    SampledStep,
    load_engine_weights,
    load_steps,
    save_engine_weights,
    save_steps,
)
from reelrl.runs.folder import Metrics
from reelrl.types import RolloutBatch

log = logging.getLogger(__name__)


class SampleAhead(RolloutSource):
    """SampleAhead gives the engine new weights at the start of each step, and waits for it at the end.

    So the engine holds one version at a time, and a checkpoint finds the next `lag` steps' rollouts complete. If a stop
    cuts them short, the checkpoint gets the embedded engine's weights in their place.
    """

    def __init__(self, stack: ExitStack, algorithm: RLAlgorithm, data: DataSampler) -> None:
        super().__init__(algorithm, data)
        self._collect, self._worker, self._ranks = algorithm.collect, algorithm.worker, algorithm.worker.ranks
        self._lag, self._train = algorithm.trainer.settings.rollout.lag, algorithm.trainer.settings.train
        self._background_ranks = second_world(self._ranks)
        self._background_ranks.interruptible = self._worker.loop.interruptible
        self._executor = ThreadPoolExecutor(1, "rollouts")
        if self._worker.policy.device.type == "cuda":  # each thread has its own current GPU
            self._executor.submit(torch.cuda.set_device, torch.cuda.current_device()).result()
        stack.callback(self._close)
        if (settings := algorithm.trainer.settings).corrected_objective != settings.objective:
            cap = settings.corrected_objective.importance_cap
            log.info(f"rollout.lag={self._lag} makes the rollouts stale, so objective.importance_cap={cap:g} applies")
        self._sampled: dict[int, SampledStep] = {}  # by step, from the one that is being trained on
        self._sampling: Future[None] | None = None
        self._version = EngineVersion(0, 0)
        self._interrupted: tuple[EngineVersion, WeightUpdate] | None = None
        self._step, self._sampling_s = 0, 0.0

    def restore(self, start: Start) -> None:
        """Take the rollouts that the checkpoint holds, and go on from the place in the data after them."""
        super().restore(start)
        if start.branch_changes:
            log.info(f"this branch changes {', '.join(start.branch_changes)}, so it takes no rollouts from its parent")
        elif start.checkpoint:
            self._sampled = load_steps(start.checkpoint, self._data, self._ranks)
            if isinstance(self._worker.engine, EmbeddedEngine):
                self._interrupted = load_engine_weights(start.checkpoint, self._ranks)

    def _rollouts_for(self, step: int) -> tuple[RolloutBatch, dict[str, int]]:
        self._step, self._sampling_s = step, 0.0
        self._sampled = {number: sampled for number, sampled in self._sampled.items() if number >= step}
        if self._interrupted:
            (version, weights), self._interrupted = self._interrupted, None
            self._worker.engine.load_weights(weights)
            self._start_sampling(version)
            self._wait()
        version = EngineVersion(step - 1, self._worker.runner.updates)
        if step > 1 and (missing := self._missing(step - 1 + self._lag)):
            log.info(f"step {missing[0]} was not sampled ahead, so its rollouts come from the checkpoint's own weights")
        if step not in self._sampled:  # there is nothing to train on meanwhile
            self._sample([step], version, background=None)
        self._worker.publish(self._sampled[step].rollouts.groups)
        self._start_sampling(version)
        return self._sampled[step].rollouts, self._sampled[step].position

    def _missing(self, last: int) -> list[int]:
        """Return the steps up to `last` that have no rollouts yet. Those past the run's end are for its checkpoint."""
        last = last if self._train.save_freq else min(last, self._train.last_step)
        return [step for step in range(self._step, last + 1) if step not in self._sampled]

    def _start_sampling(self, version: EngineVersion) -> None:
        """Start on all that is left to sample from this version, which the engine has just been given."""
        steps, self._version = self._missing(version.step + 1 + self._lag), version
        self._sampling = self._executor.submit(self._sample, steps, version, self._background_ranks)

    def _sample(self, steps: list[int], version: EngineVersion, background: Ranks | None) -> None:
        for step in steps:
            started = perf_counter()
            rollouts = self._collect(self._data, step, background)
            self._sampled[step] = SampledStep(rollouts, self._data.position, version.step)
            self._sampling_s += perf_counter() - started

    def _wait(self) -> None:
        """Wait until the engine is idle, and raise any error of its thread."""
        if self._sampling:
            self._ranks.run_and_gather(self._sampling.result, may_stop=True)
            self._sampling = None

    def end_step(self) -> None:
        super().end_step()
        self._wait()

    def step_metrics(self) -> Metrics:
        """Return how stale the step's rollouts were, and for how long each side worked and waited during the step."""
        times = super().step_metrics()
        return (
            {"rollout/staleness": self._step - 1 - self._sampled[self._step].weights_step}
            | times
            | {
                "time/rollout_s": self._sampling_s,
                "time/trainer_idle_s": times["time/step_s"] - times["time/update_s"],
                "time/sampler_idle_s": times["time/step_s"] - self._sampling_s,
            }
        )

    def stop(self) -> None:
        self._worker.loop.interrupt()
        wait(filter(None, [self._sampling]))  # the ranks' threads tell each other, and so all stop in the same batch

    def save(self, folder: Path, step: int) -> list[Path]:
        ahead = {number: self._sampled[number] for number in self._sampled if step < number <= step + self._lag}
        paths = save_steps(folder, ahead, self._ranks)
        was_cut_short = self._sampling and len(ahead) < self._lag and self._version.step < step
        if was_cut_short and isinstance(engine := self._worker.engine, EmbeddedEngine):
            paths += save_engine_weights(folder, self._version, engine.trained_weights(), self._ranks)
        return paths

    def _close(self) -> None:
        """End the thread. After a failure of this rank alone, it may be in a collective until the others have gone."""
        self._worker.loop.interrupt()
        self._executor.shutdown(wait=self._ranks.size == 1)
