"""The training loop, for RL and SFT alike."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from reelrl.checks.inputs import Inputs
from reelrl.data.stream import Order
from reelrl.distributed.ranks import Ranks
from reelrl.errors import Diverged, InputError, Interrupted, ReelError, Unrecorded, brief
from reelrl.jobs.actor import Actor
from reelrl.jobs.metrics import number_text
from reelrl.jobs.optimizer import Optimizer
from reelrl.jobs.resume import Start
from reelrl.jobs.rl import Reinforcement
from reelrl.jobs.sft import Supervised
from reelrl.jobs.skips import Incidents
from reelrl.runs.checkpoint import Progress, prune_checkpoints, save_checkpoint
from reelrl.runs.folder import VALIDATED, Metrics, RunFolder, has_trained
from reelrl.runs.trajectories import skipped_trajectory
from reelrl.types import Batch, Group, ShowProgress

log = logging.getLogger(__name__)


class Method(Protocol):
    """What differs between RL and SFT. Only `update` changes weights. The lists of text are trajectories."""

    optimizers: list[Optimizer]

    def collect(self, stream: Order, step: int) -> Batch: ...

    def update(self, groups: list[Group], step: int) -> tuple[Metrics, list[str]]: ...

    def validate(self, show: ShowProgress) -> tuple[Metrics, list[str]]: ...

    def describe(self, metrics: Metrics) -> tuple[str, float]:
        """A few words for the log, and the number of tokens in the step."""
        ...


class Trainer:
    def __init__(self, inputs: Inputs, folder: RunFolder, start: Start, ranks: Ranks, show: ShowProgress) -> None:
        self._inputs, self._folder, self._ranks, self._show = inputs, folder, ranks, show
        self._settings = settings = inputs.settings
        actor = Actor(inputs, ranks)
        optimizer = Optimizer(actor.policy, ranks, settings)
        self._method: Method = (Supervised if inputs.job == "sft" else Reinforcement)(inputs, actor, optimizer)
        self._stream = inputs.data.order(settings)
        self._stream.seek(start.progress.position)
        self._progress = start.progress  # always that of the last whole step
        self._saved_step = start.progress.step
        if start.checkpoint:
            for optimizer in self._method.optimizers:
                optimizer.load(start.checkpoint)
            log.info(f"going on from {start.checkpoint.path}")

    def run(self) -> None:
        train = self._settings.train
        try:
            self._catch_up()
            for step in range(self._progress.step + 1, train.steps + 1):
                self._step(step)
                if self._is_due(train.save_freq):
                    self._save()
                self._write(self._folder.append_metrics, self._progress.metrics | self._validate_if_due())
        except (Diverged, Unrecorded):
            raise
        except ReelError as error:  # the others come from outside the update, so the last step is still whole
            self._save()
            if isinstance(error, Interrupted):
                message = f"stopped after step {self._progress.step}; run the same command to go on"
                raise Interrupted(error.signal_number, message) from None
            if isinstance(error, InputError) and self._progress.step:
                last = self._folder.checkpoints / f"global_step_{self._progress.step}"
                log.info(f"if you change a shard or a setting of the experiment, go on with run.branch_from={last}")
            raise

    def _step(self, step: int) -> None:
        self._show("training", step - 1, self._settings.train.steps)
        started = time.perf_counter()
        batch = self._method.collect(self._stream, step)
        sampled = time.perf_counter()
        metrics, lines = self._method.update(batch.groups, step)
        metrics |= Incidents().add(batch).report()
        self._write(self._folder.write_trajectories, "train", step, [*lines, *map(skipped_trajectory, batch.skips)])
        ended = time.perf_counter()
        metrics = {"step": step, **metrics} | {
            "time/rollout_s": sampled - started,
            "time/update_s": ended - sampled,
            "time/step_s": ended - started,
        }
        counts = {name: n for optimizer in self._method.optimizers for name, n in optimizer.counts.items()}
        self._progress = Progress(step, self._stream.position, metrics, **counts)
        log.info(self._describe(metrics))
        self._show("training", step, self._settings.train.steps)

    def _write(self, write: Callable[..., None], *arguments: Any) -> None:
        def work() -> None:
            try:
                write(*arguments)
            except OSError as error:
                raise Unrecorded(
                    f"can't write in {self._folder.path} ({error.strerror or brief(error)}); "
                    "free some space, and run the same command to go on"
                ) from error

        self._ranks.first(work)

    def _describe(self, metrics: Metrics) -> str:
        (text, tokens), seconds = self._method.describe(metrics), metrics["time/step_s"]
        return (
            f"step {metrics['step']}/{self._settings.train.steps}: {text}, grad norm {metrics['grad_norm']:.3g}, "
            f"length {metrics['response_length']:.1f}, {seconds:.1f} s, {tokens / seconds:,.0f} tokens/s"
            + (f", sent {sent / 1e6:,.1f} MB" if (sent := metrics["comm/bytes_sent"]) else "")
            + (f", {served / 1e6:,.1f} MB of weights" if (served := metrics.get("comm/weight_bytes")) else "")
        )

    def _catch_up(self) -> None:
        """Record the step that we start from. A stop may have come between its checkpoint and its validation."""
        self._write(prune_checkpoints, self._folder.checkpoints, self._settings.train.keep_checkpoints)
        recorded = [line for line in self._ranks.first(self._folder.metrics) if line["step"] == self._progress.step]
        if not recorded:
            if len(metrics := self._progress.metrics | self._validate_if_due()) > 1:
                self._write(self._folder.append_metrics, metrics)
        elif VALIDATED not in recorded[0] and (scores := self._validate_if_due()):
            self._write(self._folder.replace_last_metrics, recorded[0] | scores)

    def _is_due(self, frequency: int) -> bool:
        step, untrained_here = self._progress.step, not has_trained(self._progress.metrics)
        return frequency > 0 and (untrained_here or step % frequency == 0 or step >= self._settings.train.steps)

    def _validate_if_due(self) -> Metrics:
        if not self._inputs.val or not self._is_due(self._settings.train.test_freq):
            return {}
        started = time.perf_counter()
        metrics, lines = self._method.validate(self._show)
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
        return [path for optimizer in self._method.optimizers for path in optimizer.save(folder)]
