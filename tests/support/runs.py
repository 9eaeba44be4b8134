"""Run the trainer, here or in a process that is signalled at a chosen point, and read what it left."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch

from reelrl.config import load_settings
from reelrl.distributed.checkpoint_shards import ShardReader
from reelrl.errors import ReelError
from reelrl.jobs import launch
from reelrl.runs.checkpoint import list_checkpoints, newest_checkpoint

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "reelrl.jobs.loop",
        "reelrl.jobs.rl",
        "reelrl.trainer.fsdp",
        "reelrl.distributed.initialize",
        "pytest",
        *(f"transformers.models.qwen3_vl.{part}_qwen3_vl" for part in ("modeling", "processing")),
    ]
)


def train(arguments, job="train"):
    return launch.train(load_settings(arguments), job=job)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def status(folder):
    return json.loads((folder / "run.json").read_text())["status"]


def weights(folder):
    return saved(folder, "weights")


def saved(folder, kind):
    """The whole tensors of one kind in the newest checkpoint, of any number of ranks."""
    with ShardReader(newest_checkpoint(folder / "checkpoints").paths(kind)) as shards:
        return {name: shards.read(name) for name in shards.names}


def distance(first, second):
    assert first.keys() == second.keys()
    return float(torch.cat([(first[name] - second[name]).detach().flatten() for name in first]).norm())


def assert_same_metrics(found, expected, skip=("time/", "comm/", "logprob_gap/")):
    for line, wanted in zip(found, expected, strict=True):
        kept = [{key: value for key, value in each.items() if not key.startswith(skip)} for each in (line, wanted)]
        assert kept[0] == pytest.approx(kept[1], rel=1e-3, abs=1e-6)


def outcome(folder):
    """All of a run that has to repeat bit for bit."""
    metrics = [{k: v for k, v in line.items() if not k.startswith("time/")} for line in lines(folder / "metrics.jsonl")]
    newest = list_checkpoints(folder / "checkpoints")[-1]
    files = [*newest.glob("*.safetensors"), *(folder / "trajectories").iterdir()]
    return metrics, {path.name: path.read_bytes() for path in files}


def signalled(arguments, signal_number, event, count=1, job="train"):
    """Train in a child that signals itself just before the `count`th event containing `event`. Gives its exit code.

    Events are `open PATH` for writing, `os.rename PATH`, `os.remove PATH`, `forward`, `backward` and `adam`.
    """
    child = PROCESSES.Process(target=_child, args=(arguments, signal_number, event, count, job))
    child.start()
    child.join()
    return child.exitcode


def _child(arguments, signal_number, event, count, job):
    arm(arguments, signal_number, event, count)
    try:
        train(arguments, job)
    except ReelError as error:
        sys.exit(error.exit_code)


def arm(arguments, signal_number, event, count=1):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from reelrl.models.head import Head

    folder = str(load_settings(arguments).run.folder)

    def happened(name):
        nonlocal count
        if event in name and (count := count - 1) == 0:
            os.kill(os.getpid(), signal_number)

    def audit(name, details):
        writes = name in ("os.rename", "os.remove", "os.rmdir") or (name == "open" and details[2] & os.O_ACCMODE)
        # rmtree names files from their folder, and not in full
        if writes and isinstance(details[0], str | Path) and (folder in str(details[0]) or name == "os.remove"):
            happened(f"{name} {str(details[0]).removeprefix(folder)}")

    def watch(owner, method, name):
        original = getattr(owner, method)
        setattr(owner, method, lambda *args, **kwargs: happened(name) or original(*args, **kwargs))

    sys.addaudithook(audit)
    watch(Head, "distribution", "forward")
    watch(torch.Tensor, "backward", "backward")
    register_optimizer_step_post_hook(lambda *_: happened("adam"))
