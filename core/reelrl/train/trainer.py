"""The RL loop."""

import logging
import time

from reelrl.data import Stream
from reelrl.errors import Diverged, Interrupted, ReelError
from reelrl.evidence import Metrics, RunFolder
from reelrl.evidence.trajectories import trajectory
from reelrl.policy.reference import Reference
from reelrl.rollout.collector import check_error_rate
from reelrl.train.actor import Actor
from reelrl.train.checkpoint import Progress, prune_checkpoints, save_checkpoint
from reelrl.train.checks import Inputs
from reelrl.train.metrics import rollout_metrics
from reelrl.train.optimizer import Optimizer
from reelrl.train.resume import Start
from reelrl.train.stop import StopSignal
from reelrl.train.update import Updater
from reelrl.types import Group, ShowProgress

log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, inputs: Inputs, folder: RunFolder, start: Start, stop: StopSignal, show: ShowProgress) -> None:
        assert inputs.train is not None
        self._inputs, self._folder, self._stop, self._show = inputs, folder, stop, show
        self._settings = settings = inputs.settings
        self._actor = Actor(inputs)
        policy = self._actor.policy
        reference = Reference(policy, inputs.model, settings) if settings.objective.kl_coef else None
        self._optimizer = Optimizer(policy.trainable_weights(), settings.train, settings.model.offload_optimizer)
        self._updater = Updater(policy, reference, self._optimizer, settings)
        self._stream = Stream(inputs.train, settings.data, settings.train.seed)
        self._stream.seek(start.progress.position)
        self._progress = start.progress  # always that of the last whole step
        self._saved_step = start.progress.step
        if start.checkpoint:
            self._optimizer.load(start.checkpoint)
            log.info(f"going on from {start.checkpoint.path}")

    def run(self) -> None:
        train = self._settings.train
        try:
            self._catch_up()
            for step in range(self._progress.step + 1, train.steps + 1):
                self._step(step)
                if self._is_due(train.save_freq):
                    self._save()
                self._folder.append_metrics(self._progress.metrics | self._validate_if_due())
        except Diverged:
            raise
        except ReelError as error:  # the others come from outside the update, so the last step is still whole
            self._save()
            if isinstance(error, Interrupted):
                message = f"stopped after step {self._progress.step}; run the same command to go on"
                raise Interrupted(error.signal_number, message) from None
            raise

    def _step(self, step: int) -> None:
        self._show("training", step - 1, self._settings.train.steps)
        started = time.perf_counter()
        with self._stop.interruptible():
            groups, replaced = self._collect(step)
        sampled = time.perf_counter()
        metrics = {"step": step} | rollout_metrics(groups + replaced) | self._updater.update(groups, step)
        lines = [trajectory(group, trained=i < len(groups)) for i, group in enumerate(groups + replaced)]
        self._folder.write_trajectories("train", step, lines)
        ended = time.perf_counter()
        metrics |= {"comm/bytes_sent": 0, "comm/bytes_dense": 0}  # one process has no one to send to
        metrics |= {
            "time/rollout_s": sampled - started,
            "time/update_s": ended - sampled,
            "time/step_s": ended - started,
        }
        optimizer = self._optimizer
        self._progress = Progress(step, self._stream.position, metrics, optimizer.updates, optimizer.nonfinite_streak)
        log.info(_describe_step(metrics, self._settings.train.steps, self._settings.rollout.samples))
        self._show("training", step, self._settings.train.steps)

    def _collect(self, step: int) -> tuple[list[Group], list[Group]]:
        """The groups to train on, and those with equal rewards that refills replaced (DAPO, arXiv 2503.14476)."""
        settings, wanted = self._settings, self._settings.train.prompts_per_step
        groups: list[Group] = []
        for _ in range(1 + settings.train.refill_rounds):
            if missing := wanted - sum(not group.flat for group in groups):
                questions = self._stream.take(missing)
                groups += self._actor.collector.collect(questions, self._actor.sampling, settings.rollout.samples, step)
        rewards = [(group.question, episode.reward) for group in groups for episode in group.episodes]
        check_error_rate(rewards, settings.reward.max_error_rate)
        if len(groups) > wanted:
            groups.sort(key=lambda group: group.flat)
        return groups[:wanted], groups[wanted:]

    def _catch_up(self) -> None:
        """Record the step that we start from. A stop may have come between its checkpoint and its validation."""
        prune_checkpoints(self._folder.checkpoints, self._settings.train.keep_checkpoints)
        recorded = [line for line in self._folder.metrics() if line["step"] == self._progress.step]
        if not recorded:
            if len(metrics := self._progress.metrics | self._validate_if_due()) > 1:
                self._folder.append_metrics(metrics)
        elif "val/accuracy" not in recorded[0] and (scores := self._validate_if_due()):
            self._folder.replace_last_metrics(recorded[0] | scores)

    def _is_due(self, frequency: int) -> bool:
        step, untrained_here = self._progress.step, "loss" not in self._progress.metrics
        return frequency > 0 and (untrained_here or step % frequency == 0 or step >= self._settings.train.steps)

    def _validate_if_due(self) -> Metrics:
        if not self._inputs.val or not self._is_due(self._settings.train.test_freq):
            return {}
        started = time.perf_counter()
        with self._stop.interruptible():
            metrics, lines = self._actor.validate(self._show)
        self._folder.write_trajectories("val", self._progress.step, lines)
        scores = {key.removeprefix("val/"): value for key, value in metrics.items() if key.startswith("val/accuracy")}
        shown = ", ".join(f"{key} {_number(value)}" for key, value in scores.items() if "/source/" not in key)
        log.info(f"validation at step {self._progress.step}: {shown}")
        return metrics | {"time/val_s": time.perf_counter() - started}

    def _save(self) -> None:
        if self._saved_step == self._progress.step:
            return
        self._saved_step = self._progress.step  # first, so that a save that fails is not tried again on the way out
        folder, settings = self._folder.checkpoints, self._settings.model_dump(mode="json")
        log.info(
            f"saved {save_checkpoint(folder, self._progress, settings, self._inputs.digests, self._optimizer.save)}"
        )
        prune_checkpoints(folder, self._settings.train.keep_checkpoints)


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _describe_step(metrics: Metrics, steps: int, samples: int) -> str:
    tokens = metrics["groups/sampled"] * (metrics["prompt_length"] + samples * metrics["response_length"])
    errors = f", {metrics['reward/errors']} reward errors" if metrics["reward/errors"] else ""
    return (
        f"step {metrics['step']}/{steps}: reward {_number(metrics['reward/mean'])}{errors}, "
        f"grad norm {metrics['grad_norm']:.3g}, entropy {metrics['entropy']:.2f}, "
        f"length {metrics['response_length']:.1f}, {metrics['time/step_s']:.1f} s, "
        f"{tokens / metrics['time/step_s']:,.0f} tokens/s"
    )
