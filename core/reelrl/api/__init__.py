"""Train and evaluate from Python, as the commands of the same names do."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from reelrl.api.isolation import run_isolated
from reelrl.api.layers import Function, Layer, Rewards, resolve_layers
from reelrl.checks.inputs import Job
from reelrl.jobs import launch


@dataclass(frozen=True)
class RunResult(os.PathLike[str]):
    """A RunResult is what `train` and `sft` return. As a layer, it stands for the run's folder and settings."""

    dir: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl

    def __fspath__(self) -> str:
        return str(self.dir)


@dataclass(frozen=True)
class EvalResult:
    """An EvalResult is what `evaluate` returns."""

    dir: Path  # the run's folder
    metrics: dict[str, Any]  # `step`, and the `val/` metrics
    trajectories: Path  # the file with each question's replies


def train(
    *layers: Layer,
    reward: Rewards | None = None,
    advantage: Function | None = None,
    loss: Function | None = None,
    env: Function | None = None,
) -> RunResult:
    """Train with RL. The same call again resumes.

    A layer is a YAML file, a run's folder, a `key=value` string or a dict of settings, and a later one wins. The
    keywords come last: each takes a function, or the text that its setting takes. Bad input raises InputError, a run
    that fails raises ReelError, and Ctrl-C saves the last whole step before it raises KeyboardInterrupt.
    """
    return _train("train", layers, reward=reward, advantage=advantage, loss=loss, env=env)


def sft(*layers: Layer, reward: Rewards | None = None, env: Function | None = None) -> RunResult:
    """Train on the rows' assistant turns, or else on their ground truths. `reward` and `env` serve the validation."""
    return _train("sft", layers, reward=reward, env=env)


def evaluate(*layers: Layer, reward: Rewards | None = None, env: Function | None = None) -> EvalResult:
    """Score a run's newest checkpoint, or a model, on `data.val`."""
    settings, functions = resolve_layers(layers, reward=reward, env=env)
    metrics, path = run_isolated(partial(launch.evaluate, settings), functions)
    return EvalResult(settings.run.folder.absolute(), metrics, path.absolute())


def _train(job: Job, layers: Sequence[Layer], **keywords: Rewards | None) -> RunResult:
    settings, functions = resolve_layers(layers, **keywords)
    return RunResult(settings.run.folder.absolute(), run_isolated(partial(launch.train, settings, job=job), functions))
