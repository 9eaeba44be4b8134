"""Write the rollouts that were sampled ahead into a checkpoint, and read them back on any number of ranks.

Each rank's `rollouts.safetensors` has a JSON record for each group that it sampled, and the tensors of their media. The
questions are not stored, since the data gives them again in the same order.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reelrl.data.stream import DataSampler
from reelrl.distributed.checkpoint_shards import ShardReader, write_shards
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import WeightUpdate
from reelrl.rollout.group_records import group_from_record, group_record, index_of
from reelrl.runs.checkpoint import Checkpoint
from reelrl.types import RolloutBatch, Skip

ROLLOUTS, ENGINE = "rollouts", "engine"  # the files' names
INDEX = "index"  # the name of the one record in each that describes the rest


@dataclass(frozen=True)
class SampledStep:
    """A SampledStep holds one step's rollouts until the trainer takes them."""

    rollouts: RolloutBatch
    position: dict[str, int]  # in the data, after them
    weights_step: int  # the step after which the weights that sampled them were taken


@dataclass(frozen=True)
class EngineVersion:
    """An EngineVersion says which of the trainer's weights the engine has."""

    step: int
    updates: int  # the optimizer steps up to then


def save_steps(folder: Path, steps: Mapping[int, SampledStep], ranks: Ranks) -> list[Path]:
    """Write this rank's groups, and on rank 0 also what each step drew and skipped."""
    tensors: dict[str, Tensor] = {}
    for step, sampled in steps.items():
        for number, group in enumerate(sampled.rollouts.groups):
            if group.owner == ranks.rank:
                record, media = group_record(group, sampled.rollouts.questions)
                tensors[f"{step}/{number}"] = _as_tensor(record)
                tensors |= {f"{step}/{number}/{name}": tensor[None] for name, tensor in media.items()}
    if steps and not ranks.rank:
        tensors[INDEX] = _as_tensor([_describe(step, steps[step]) for step in sorted(steps)])
    return _write(folder, ROLLOUTS, tensors, ranks)


def _describe(step: int, sampled: SampledStep) -> dict[str, Any]:
    rollouts = sampled.rollouts
    return {
        "step": step,
        "weights_step": sampled.weights_step,
        "questions": len(rollouts.questions),
        "owners": [group.owner for group in rollouts.groups],
        "skips": [[index_of(skip.question, rollouts.questions), skip.reason] for skip in rollouts.skips],
        "metrics": rollouts.metrics,
    }


def load_steps(checkpoint: Checkpoint, data: DataSampler, ranks: Ranks) -> dict[int, SampledStep]:
    """Return the checkpoint's rollouts by step. `data` starts at the checkpoint's position, and ends after them."""
    if not (paths := _verified(checkpoint, ROLLOUTS, ranks)):
        return {}

    def load(index: dict[str, Any]) -> SampledStep:
        questions, groups = tuple(data.take(index["questions"])), []
        for number, owner in enumerate(owner % ranks.size for owner in index["owners"]):
            name = f"{index['step']}/{number}"
            own = [key for key in reader.names if key.startswith(f"{name}/")] if owner == ranks.rank else []
            media = {key.removeprefix(f"{name}/"): reader.read(key)[0] for key in own}
            groups.append(replace(group_from_record(_read_json(reader, name), media, questions), owner=owner))
        skips = tuple(Skip(questions[number], reason) for number, reason in index["skips"])
        rollouts = RolloutBatch(tuple(groups), skips, questions, index["metrics"])
        return SampledStep(rollouts, data.position, index["weights_step"])

    with ShardReader(paths) as reader:
        return ranks.run_on_each(lambda: {index["step"]: load(index) for index in _read_json(reader, INDEX)})


def save_engine_weights(
    folder: Path, version: EngineVersion, weights: Mapping[str, Tensor], ranks: Ranks
) -> list[Path]:
    """Write the embedded engine's trained weights. Every rank has them all, so the ranks share the writing."""
    tensors = {name: weights[name][None] for name in list(weights)[ranks.rank :: ranks.size]}
    return _write(folder, ENGINE, tensors | ({} if ranks.rank else {INDEX: _as_tensor(asdict(version))}), ranks)


def load_engine_weights(checkpoint: Checkpoint, ranks: Ranks) -> tuple[EngineVersion, WeightUpdate] | None:
    """Return the weights that the embedded engine was sampling from when the run stopped, if it was."""
    if not (paths := _verified(checkpoint, ENGINE, ranks)):
        return None

    def parameters() -> Iterator[tuple[str, Tensor]]:
        with ShardReader(paths) as reader:
            yield from ((name, reader.read(name)[0]) for name in reader.names if name != INDEX)

    with ShardReader(paths) as reader:
        version = EngineVersion(**_read_json(reader, INDEX))
    return version, WeightUpdate(version.updates, parameters, merged_buckets=lambda everything: iter(()))


def _write(folder: Path, kind: str, tensors: Mapping[str, Tensor], ranks: Ranks) -> list[Path]:
    path = folder / f"{kind}{f'-{ranks.rank:05d}' * (ranks.size > 1)}.safetensors"
    shards = [(name, tensor, 0) for name, tensor in tensors.items()]
    ranks.run_and_gather(lambda: write_shards(path, shards, shards) if shards else None)
    return [path] if shards else []


def _verified(checkpoint: Checkpoint, kind: str, ranks: Ranks) -> list[Path]:
    paths = checkpoint.paths(kind)
    ranks.run_and_gather(lambda: checkpoint.verify([path.name for path in paths][ranks.rank :: ranks.size]))
    return paths


def _as_tensor(record: Any) -> Tensor:
    """Return the record's JSON as bytes. As in a trajectory, a value that JSON can't hold becomes text."""
    return torch.frombuffer(bytearray(json.dumps(record, default=str).encode()), dtype=torch.uint8)


def _read_json(reader: ShardReader, name: str) -> Any:
    return json.loads(reader.read(name).numpy().tobytes())
