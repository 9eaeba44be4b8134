"""Keep a run's books: its place in the data, its metrics and trajectories, its validations and its checkpoints."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from reelrl.algo.plugins import LossFailed
from reelrl.checks.inputs import Inputs
from reelrl.errors import Diverged, InputError, Interrupted, ReelError, Unrecorded, brief
from reelrl.jobs.algorithm import Algorithm, StepRecord
from reelrl.jobs.incidents import Incidents
from reelrl.jobs.metrics import number_text
from reelrl.jobs.resume import Start
from reelrl.jobs.rollout_source import RolloutSource
from reelrl.jobs.throughput import Throughput
from reelrl.monitor.findings_log import FindingsLog
from reelrl.runs.checkpoint import Progress, prune_checkpoints, save_checkpoint
from reelrl.runs.folder import VALIDATED, Metrics, RunFolder, has_trained
from reelrl.runs.trajectories import skipped_trajectory
from reelrl.trainer.checkpointing import load_trainer, progress_counts, save_trainer
from reelrl.types import RolloutBatch, ShowProgress

log = logging.getLogger(__name__)


class Run:
    """A Run records each step, so that a stop at any moment leaves a folder from which the same command goes on."""

    def __init__(
        self,
        inputs: Inputs,
        algorithm: Algorithm,
        rollouts: RolloutSource,
        folder: RunFolder,
        start: Start,
        show: ShowProgress,
    ) -> None:
        """Restore the trainers and the rollouts from the checkpoint that the run starts from, if any."""
        self._inputs, self._algorithm, self._folder, self._show = inputs, algorithm, folder, show
        self._settings, self._ranks = inputs.settings, algorithm.trainer.ranks
        self.rollouts, self._throughput = rollouts, Throughput(algorithm.trainers)
        self._findings: FindingsLog | None = None
        rollouts.restore(start)
        self._progress = start.progress  # always that of the last whole step
        self._saved_step, self._last_step = start.progress.step, inputs.settings.train.last_step
        if start.checkpoint:
            for trainer in algorithm.trainers:
                load_trainer(trainer, start.checkpoint)
            log.info(f"going on from {start.checkpoint.path}")

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Save the last whole step if a signal or an error from outside the update stops the run."""
        try:
            yield
        except (Diverged, Unrecorded, LossFailed):  # the weights are no longer those of a recorded step
            raise
        except ReelError as error:
            self.rollouts.stop()
            self._save()
            if isinstance(error, Interrupted):
                message = f"stopped after step {self._progress.step}; run the same command to go on"
                raise Interrupted(error.signal_number, message) from None
            if isinstance(error, InputError) and self._saved_step:
                last = self._folder.checkpoints / f"global_step_{self._saved_step}"
                log.info(f"if you change a shard or a setting of the experiment, go on with run.branch_from={last}")
            raise

    def _counts(self) -> dict[str, int]:
        return {key: count for trainer in self._algorithm.trainers for key, count in progress_counts(trainer).items()}

    def steps(self) -> Iterator[int]:
        """Record the step that the run starts from, and then yield the steps that are left."""
        self._record_start()
        self._findings = None if self._ranks.rank else FindingsLog(self._folder, self._settings)
        for step in range(self._progress.step + 1, self._last_step + 1):
            self._show("training", step - 1, self._settings.train.steps)
            yield step

    def record(self, step: int, rollouts: RolloutBatch, record: StepRecord) -> None:
        """Write the step's trajectories and metrics, with a checkpoint and a validation if they are due."""
        metrics = {"step": step} | record.metrics | Incidents().add(rollouts).report()
        lines = [*record.trajectories, *map(skipped_trajectory, rollouts.skips)]
        self._write(self._folder.write_trajectories, "train", step, lines)
        try:
            self.rollouts.end_step()
        finally:  # the step is whole, even if the sampling for a later one fails
            metrics |= self.rollouts.step_metrics()
            self._progress = Progress(step, self.rollouts.position, metrics, **self._counts())
        text, tokens = self._algorithm.describe(metrics)
        metrics |= self._throughput.step_metrics(metrics, tokens)
        log.info(self._describe(metrics, text))
        self._show("training", step, self._settings.train.steps)
        if self._is_due(self._settings.train.save_freq):
            self._save()
        self._write(self._folder.append_metrics, line := metrics | self._validate_if_due())
        if self._findings:
            self._findings.add(line)

    def _write(self, write: Callable[..., None], *arguments: Any) -> None:
        def work() -> None:
            try:
                write(*arguments)
            except OSError as error:
                raise Unrecorded(
                    f"can't write in {self._folder.path} ({error.strerror or brief(error)}); "
                    "free some space, and run the same command to go on"
                ) from error

        self._ranks.run_on_rank0(work)

    def _describe(self, metrics: Metrics, text: str) -> str:
        seconds, rate = metrics["time/step_s"], metrics["time/tokens_per_s"]
        return (
            f"step {metrics['step']}/{self._settings.train.steps}: {text}, grad norm {metrics['grad_norm']:.3g}, "
            f"length {metrics['response_length']:.1f}, {seconds:.1f} s, {rate:,.0f} tokens/s"
            + (f", sent {decimal(sent)}" if (sent := metrics["comm/bytes_sent"]) else "")
            + (f", {decimal(served)} of weights" if (served := metrics.get("comm/weight_bytes")) else "")
        )

    def _record_start(self) -> None:
        """Record the step that we start from. A stop may have come between its checkpoint and its validation."""
        self._write(prune_checkpoints, self._folder.checkpoints, self._settings.train.keep_checkpoints)
        recorded = [
            line for line in self._ranks.run_on_rank0(self._folder.metrics) if line["step"] == self._progress.step
        ]
        if not recorded:
            if len(metrics := self._progress.metrics | self._validate_if_due()) > 1:
                self._write(self._folder.append_metrics, metrics)
        elif VALIDATED not in recorded[0] and (scores := self._validate_if_due()):
            self._write(self._folder.replace_last_metrics, recorded[0] | scores)

    def _is_due(self, frequency: int) -> bool:
        step, untrained_here = self._progress.step, not has_trained(self._progress.metrics)
        return frequency > 0 and (untrained_here or step % frequency == 0 or step >= self._last_step)

    def _validate_if_due(self) -> Metrics:
        if not self._inputs.val or not self._is_due(self._settings.train.test_freq):
            return {}
        started = time.perf_counter()
        validation = self._algorithm.validate(self._show)
        metrics, lines = validation.metrics, validation.trajectories
        self._write(self._folder.write_trajectories, "val", self._progress.step, lines)
        keys = [
            key for key in metrics if (key.startswith("val/accuracy") or key == "val/loss") and "/source/" not in key
        ]
        shown = ", ".join(f"{key.removeprefix('val/')} {number_text(metrics[key])}" for key in keys)
        log.info(f"validation at step {self._progress.step}: {shown}")
        return metrics | {"time/val_s": time.perf_counter() - started}

    def _save(self) -> None:
        if self._saved_step == self._progress.step:
            return
        self._saved_step = self._progress.step  # first, so that a save that fails is not tried again on the way out
        folder, settings = self._folder.checkpoints, self._settings.model_dump(mode="json")
        path = save_checkpoint(folder, self._progress, settings, self._inputs.digests, self._ranks, self._write_tensors)
        log.info(f"saved {path}")
        self._write(prune_checkpoints, folder, self._settings.train.keep_checkpoints)

    def _write_tensors(self, folder: Path) -> list[Path]:
        paths = [path for trainer in self._algorithm.trainers for path in save_trainer(trainer, folder)]
        return paths + self.rollouts.save(folder, self._progress.step)
