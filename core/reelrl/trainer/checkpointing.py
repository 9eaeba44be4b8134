"""Write a trainer's weights, moments and hook state into a checkpoint, and load them on any number of ranks."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from reelrl.distributed.checkpoint_shards import Shard, ShardReader, write_shards
from reelrl.distributed.layout import row_span
from reelrl.errors import InputError, ReelError
from reelrl.models.streaming import Weights
from reelrl.runs.checkpoint import Checkpoint
from reelrl.trainer.backend import STATE
from reelrl.trainer.trainer import Trainer

WEIGHTS, MOMENTS, HOOKS = "weights", "optimizer", "compression"  # the files' names


def progress_counts(trainer: Trainer) -> dict[str, int]:
    """Return the trainer's fields of a checkpoint's `Progress`."""
    return {f"{trainer.prefix}updates": trainer.updates, f"{trainer.prefix}nonfinite_streak": trainer.nonfinite_streak}


def save_trainer(trainer: Trainer, folder: Path) -> list[Path]:
    """Write this rank's files. Replicas hold the same weights and moments, and so share the writing among them."""
    ranks, backend = trainer.ranks, trainer.backend

    names = list(backend.shapes)[ranks.replicas.index :: ranks.replicas.size]
    spans = {name: row_span(backend.shapes[name][0], ranks.shards.index, ranks.shards.size) for name in names}

    def layout(kinds: Sequence[str]) -> list[Shard]:
        return [
            (_key(name, kind), torch.empty(len(span), *backend.shapes[name][1:], device="meta"), span.start)
            for kind in kinds
            for name, span in spans.items()
        ]

    def shards(kinds: Sequence[str]) -> Iterator[Shard]:
        for kind in kinds:
            yield from (
                (_key(name, kind), rows, spans[name].start) for name, rows in backend.state(kind) if name in spans
            )

    moments, hooks = STATE[1:] if trainer.updates else (), list(trainer.hooks.state())
    files = {name: (layout(kinds), shards(kinds)) for name, kinds in ((WEIGHTS, STATE[:1]), (MOMENTS, moments))}
    paths, errors, suffix = [], [], f"-{ranks.rank:05d}" if ranks.size > 1 else ""
    for name, (planned, values) in (files | {HOOKS: (hooks, iter(hooks))}).items():
        try:
            if planned:
                paths.append(folder / f"{trainer.prefix}{name}{suffix}.safetensors")
                write_shards(paths[-1], planned, values)
        except ReelError as error:
            errors.append(error)
        deque(values, maxlen=0)  # ZeRO gathers each tensor from all ranks, so none may stop early

    def raise_first_error() -> None:
        if errors:
            raise errors[0]

    ranks.run_and_gather(raise_first_error)
    return paths


def _key(name: str, kind: str) -> str:
    return name if kind == STATE[0] else f"{name}/{kind}"


def load_trainer(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Restore all that `save_trainer` wrote."""
    weights, moments, state = (checkpoint.paths(trainer.prefix + kind) for kind in (WEIGHTS, MOMENTS, HOOKS))
    if trainer.prefix and not weights:  # a branch from a run without a critic
        return
    trainer.updates, trainer.nonfinite_streak = (getattr(checkpoint.progress, key) for key in progress_counts(trainer))
    ranks, names = trainer.ranks, [path.name for path in weights + moments + state]
    ranks.run_and_gather(lambda: checkpoint.verify(names[ranks.rank :: ranks.size]))
    with ShardReader(weights + moments) as reader, torch.no_grad():
        _check_shapes(checkpoint, reader, trainer.backend.shapes)
        trainer.backend.restore(lambda kind, name, rows: reader.read(_key(name, kind), rows), trainer.updates)
    with ShardReader(state) as reader:
        trainer.hooks.load_state(reader, checkpoint.settings)


@torch.no_grad()
def load_trained_weights(checkpoint: Checkpoint, weights: Mapping[str, Tensor]) -> None:
    """Fill whole weights from a checkpoint of any number of ranks."""
    with open_trained_weights(checkpoint, weights) as trained:
        for name, weight in weights.items():
            weight.copy_(trained[name]())


@contextmanager
def open_trained_weights(checkpoint: Checkpoint, weights: Mapping[str, Tensor]) -> Iterator[Weights]:
    """Check that the checkpoint trained exactly these weights, and yield a function for each that reads it whole."""
    checkpoint.verify([path.name for path in checkpoint.paths(WEIGHTS)])
    with ShardReader(checkpoint.paths(WEIGHTS)) as reader:
        _check_shapes(checkpoint, reader, {name: weight.shape for name, weight in weights.items()})
        yield {name: partial(reader.read, name) for name in weights}


def _check_shapes(checkpoint: Checkpoint, reader: ShardReader, shapes: dict[str, torch.Size]) -> None:
    saved = {name: reader.shape(name) for name in reader.names if "/" not in name}
    if differing := saved.items() ^ {name: tuple(shape) for name, shape in shapes.items()}.items():
        raise InputError(
            f"{checkpoint.path} trained other weights than these settings do, such as {min(differing)[0]}; "
            "keep its model.trainable, model.freeze_vision and model.lora"
        )
