"""Write a trainer's weights, moments and hook state into a checkpoint, and load them on any number of ranks."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from reelrl.distributed.checkpoint_shards import Shard, ShardReader, write_shards
from reelrl.distributed.layout import row_span
from reelrl.errors import InputError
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

    def shards(kind: str, suffix: str = "") -> list[Shard]:
        return [
            (name + suffix, rows, row_span(backend.shapes[name][0], ranks.shards.index, ranks.shards.size).start)
            for number, (name, rows) in enumerate(backend.state(kind))
            if number % ranks.replicas.size == ranks.replicas.index
        ]

    moments = [shard for kind in STATE[1:] if trainer.updates for shard in shards(kind, f"/{kind}")]
    files = {WEIGHTS: shards(STATE[0]), MOMENTS: moments, HOOKS: list(trainer.hooks.state())}
    suffix = f"-{ranks.rank:05d}" if ranks.size > 1 else ""
    paths = {folder / f"{trainer.prefix}{name}{suffix}.safetensors": own for name, own in files.items() if own}
    ranks.run_and_gather(lambda: list(map(write_shards, paths, paths.values())))
    return list(paths)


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
        trainer.backend.restore(
            lambda kind, name, rows: reader.read(name if kind == STATE[0] else f"{name}/{kind}", rows), trainer.updates
        )
    with ShardReader(state) as reader:
        trainer.hooks.load_state(reader, checkpoint.settings)


@torch.no_grad()
def load_trained_weights(checkpoint: Checkpoint, weights: Mapping[str, Tensor]) -> None:
    """Fill whole weights from a checkpoint of any number of ranks."""
    checkpoint.verify([path.name for path in checkpoint.paths(WEIGHTS)])
    with ShardReader(checkpoint.paths(WEIGHTS)) as reader:
        _check_shapes(checkpoint, reader, {name: weight.shape for name, weight in weights.items()})
        for name, weight in weights.items():
            weight.copy_(reader.read(name))


def _check_shapes(checkpoint: Checkpoint, reader: ShardReader, shapes: dict[str, torch.Size]) -> None:
    saved = {name: reader.shape(name) for name in reader.names if "/" not in name}
    if differing := saved.items() ^ {name: tuple(shape) for name, shape in shapes.items()}.items():
        raise InputError(
            f"{checkpoint.path} trained other weights than these settings do, such as {min(differing)[0]}; "
            "keep its model.trainable, model.freeze_vision and model.lora"
        )
