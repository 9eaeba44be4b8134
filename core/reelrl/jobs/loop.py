"""The training loop serves RL and SFT alike. docs/development.md follows one row through it."""

from dataclasses import replace

from reelrl.jobs.algorithm import Algorithm, StepRecord
from reelrl.jobs.run import Run
from reelrl.types import RolloutBatch


def train_loop(run: Run, algorithm: Algorithm) -> None:
    """Train from the run's last checkpoint to its last step."""
    with run.saving_on_failure():
        for step in run.steps():
            rollouts = run.rollouts.take(step)  # sampled and scored: now, or with `rollout.lag` during earlier updates
            run.record(step, rollouts, train_step(algorithm, rollouts, step))  # metrics, checkpoint, validation


def train_step(algorithm: Algorithm, rollouts: RolloutBatch, step: int) -> StepRecord:
    """Take all optimizer steps on one batch of rollouts."""
    trainer, batch = algorithm.trainer, algorithm.prepare(rollouts.groups, step)  # advantages, packing, old log-probs
    mini_batches = list(batch.mini_batches)
    for _ in range(batch.epochs):
        for number, mini_batch in enumerate(mini_batches):
            loss_fn = batch.loss_for(mini_batch) if batch.loss_for else algorithm.loss_fn
            # The first mini-batch is on-policy, so its first pass also yields its old log-probs, for later epochs.
            mini_batches[number] = trainer.forward_backward(mini_batch, loss_fn)
            trainer.optimizer_step(batch.lr)
    record = algorithm.summarize(rollouts.groups, replace(batch, mini_batches=mini_batches), step)
    return replace(record, metrics=record.metrics | dict(rollouts.metrics))
