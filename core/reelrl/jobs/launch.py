"""Run `train`, `sft` and `eval` from start to end. torch is imported only once the inputs have passed their checks."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from reelrl.checks.inputs import Inputs, Job
from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.errors import InputError, count
from reelrl.files import joint_digest, write_text
from reelrl.jobs.rank_setup import check_shared, start_ranks
from reelrl.jobs.resume import Start, corrections, find_start, is_finished, recorded_ranks
from reelrl.jobs.stop import StopSignal
from reelrl.runs.checkpoint import Checkpoint, newest_checkpoint
from reelrl.runs.folder import Metrics, RunFolder, has_trained
from reelrl.runs.mirror import Mirror
from reelrl.runs.uploads import start_uploaders
from reelrl.types import ShowProgress, no_progress

if TYPE_CHECKING:
    from reelrl.jobs.rollout_worker import RolloutWorker

log = logging.getLogger(__name__)


def train(settings: Settings, show: ShowProgress = no_progress, job: Job = "train") -> list[Metrics]:
    """Train, or go on training, in the run's folder, and return the metrics of each step."""
    folder, stop = RunFolder(settings.run.folder), StopSignal()
    with start_ranks(settings, job) as (inputs, ranks), ExitStack() as stack:
        ranks.interruptible = stop.interruptible
        ranks.run_on_rank0(lambda: stack.enter_context(folder.locked()))
        ranks.run_on_rank0(lambda: Mirror(folder, settings).restore() if settings.mirror.url else None)
        start = ranks.run_on_rank0(lambda: find_start(folder, inputs))
        if start.keeps_history and ranks.run_on_rank0(lambda: is_finished(folder, inputs)):
            ranks.run_on_rank0(lambda: _warn_of_old_results(folder, inputs))
        else:
            stack.enter_context(stop.watching())
            ranks.run_on_rank0(lambda: _begin(stack, folder, inputs, start, ranks))
            with ranks.explaining():
                check_shared(folder.path, ranks)
                with stop.interruptible():
                    from reelrl.checks.preflight import require
                    from reelrl.jobs.loop import train_loop
                    from reelrl.jobs.rl import RLAlgorithm
                    from reelrl.jobs.rollout_source import RolloutSource
                    from reelrl.jobs.rollout_worker import RolloutWorker
                    from reelrl.jobs.run import Run
                    from reelrl.jobs.sample_ahead import SampleAhead
                    from reelrl.jobs.sft import SFTAlgorithm

                    if job == "train":
                        require(inputs, ranks)
                    algorithm = (SFTAlgorithm if job == "sft" else RLAlgorithm)(inputs, RolloutWorker(inputs, ranks))
                    data = inputs.data.order(inputs.settings)
                    if isinstance(algorithm, RLAlgorithm) and settings.rollout.lag:
                        rollouts: RolloutSource = SampleAhead(stack, algorithm, data)
                    else:
                        rollouts = RolloutSource(algorithm, data)
                    run = Run(inputs, algorithm, rollouts, folder, start, show)
                train_loop(run, algorithm)
        return ranks.run_on_rank0(folder.metrics)


def _warn_of_old_results(folder: RunFolder, inputs: Inputs) -> None:
    if changed := corrections(folder.record() or {}, inputs):
        log.warning(
            f"nothing was trained: {folder.path} had finished before {' and '.join(changed)} changed, so its results "
            "are those of the old code; to start anew, set another run.experiment or run.dir"
        )


def _begin(stack: ExitStack, folder: RunFolder, inputs: Inputs, start: Start, ranks: Ranks) -> None:
    settings = inputs.settings
    # The record comes second: it must not vouch for the lines of an earlier experiment.
    if earlier := folder.record():
        folder.rewind(start.progress.step if start.keeps_history else -1)
    uploaders = stack.enter_context(ExitStack())  # they end last, and so see the final status
    stack.enter_context(folder.running(inputs.job, settings, inputs.digests | inputs.source_digests))
    start_uploaders(uploaders, folder, settings)
    ranks.on_abort.append(lambda reason: folder.set_status("failed", reason))
    for changed in corrections(earlier, inputs) if earlier and start.progress.step else ():
        log.warning(f"{changed} has changed since step {start.progress.step}")
    if earlier and start.progress.step and (before := recorded_ranks(earlier)) != ranks.size:
        log.warning(f"the run had {count(before, 'rank')}, and goes on with {ranks.size}; torchrun sets their number")


def evaluate(settings: Settings, show: ShowProgress = no_progress) -> tuple[Metrics, Path]:
    """Score a checkpoint, or the model itself, on `data.val`, and return the metrics and the trajectories' file."""
    checkpoint, out = checkpoint_to_score(settings), settings.run.folder / "eval"
    if not os.access(next(path for path in (out, *out.parents) if path.exists()), os.W_OK):
        named = checkpoint.path if checkpoint else "start"
        raise InputError(f"{out} can't be written; add run.dir=ANOTHER_FOLDER eval.checkpoint={named}")
    with start_ranks(with_trained_model(settings, checkpoint), "eval") as (inputs, ranks):
        record = load_worker(inputs, ranks, checkpoint).validate(show)
    step = checkpoint.progress.step if checkpoint else 0
    path = out / f"step_{step:06d}_{joint_digest(record.trajectories)[:8]}.jsonl"
    if not ranks.rank:
        write_text(path, "".join(record.trajectories))
    return {"step": step} | record.metrics, path


def with_trained_model(settings: Settings, checkpoint: Checkpoint | None) -> Settings:
    """Return the settings with the checkpoint's own account of which weights it trained."""
    if not checkpoint:
        return settings
    trained = {key: checkpoint.settings["model"][key] for key in ("freeze_vision", "trainable", "lora")}
    model = settings.model.model_dump() | trained
    model["path"] = model["path"] or checkpoint.settings["model"]["path"]
    model["chat_template"] = model["chat_template"] or checkpoint.settings["model"].get("chat_template")
    if adapter := settings.model.lora.adapter:  # it may have moved
        model["lora"] = model["lora"] | {"adapter": adapter}
    return Settings.model_validate(settings.model_dump(exclude_unset=True) | {"model": model})


def load_worker(inputs: Inputs, ranks: Ranks, checkpoint: Checkpoint | None) -> "RolloutWorker":
    """Load the model, with the checkpoint's weights if there is one, for sampling alone."""
    if checkpoint:
        checkpoint.check_model(inputs.model.digest, inputs.model.name)
    from reelrl.jobs.rollout_worker import RolloutWorker
    from reelrl.trainer.checkpointing import load_trained_weights

    worker = RolloutWorker(inputs, ranks)
    if checkpoint:
        load_trained_weights(checkpoint, worker.policy.trainable_weights())
    return worker


def checkpoint_to_score(settings: Settings) -> Checkpoint | None:
    """Return the checkpoint in `eval.checkpoint`, or else the run's newest. None stands for the starting model."""
    named, folder = settings.eval.checkpoint, RunFolder(settings.run.folder)
    if named:
        return None if named == "start" else Checkpoint.read(Path(named).expanduser())
    newest = newest_checkpoint(folder.checkpoints)
    if not newest and any(map(has_trained, folder.metrics())):
        raise InputError(
            f"{folder.path} has no checkpoint; name one in eval.checkpoint, or `start` for the model itself"
        )
    if not newest:
        log.warning(f"nothing has trained in {folder.path}, so the model itself is scored")
    return newest
