"""The optimizer on any back end, what it keeps in a checkpoint, and the learning-rate schedule."""

import logging
import math
from pathlib import Path
from statistics import fmean

import torch

from reelrl.compress.seam import Compression
from reelrl.config import Settings
from reelrl.config.schema import TrainSettings
from reelrl.distributed.checkpoint_shards import Pieces, write_pieces
from reelrl.distributed.layout import row_span
from reelrl.distributed.ranks import Ranks
from reelrl.errors import Diverged, InputError
from reelrl.models.model import Policy
from reelrl.parallel.backend import STATE, AdamW, Backend, Tensors
from reelrl.parallel.masters import Masters
from reelrl.runs.checkpoint import Checkpoint
from reelrl.runs.folder import Metrics

WEIGHTS, MOMENTS, COMPRESSION = "weights", "optimizer", "compression"
MAX_NONFINITE_STREAK = 3
log = logging.getLogger(__name__)


def learning_rate(settings: TrainSettings, step: int) -> float:
    """For a step counted from 1. A decay reaches its floor one step after the last, so that each step learns."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    if settings.schedule == "constant":
        return settings.lr
    left = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.lr * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left)


def _backend(policy: Policy, ranks: Ranks, settings: Settings) -> Backend:
    train, offload = settings.train, settings.model.offload_optimizer
    adam = AdamW(train.betas, train.weight_decay, train.max_grad_norm)
    if ranks.shards.size == 1:
        return Masters(dict(policy.trainable_weights()), adam, offload)
    if settings.parallel.backend == "fsdp2":
        from reelrl.parallel.fsdp import Fsdp

        return Fsdp(policy.model, policy.blocks, ranks.shards, adam, offload)
    from reelrl.parallel.zero import Zero

    return Zero(policy.model, policy.blocks, ranks.shards, adam, int(settings.parallel.backend[-1]))


class Optimizer:
    def __init__(self, policy: Policy, ranks: Ranks, settings: Settings, prefix: str = "") -> None:
        """`prefix` sets its files and its counts apart from another's in the same checkpoint."""
        self._prefix, self._norms = prefix, list[float]()
        self.updates = 0
        self.nonfinite_streak = 0
        self.ranks, self._policy, self._settings = ranks, policy, settings
        self.backend = _backend(policy, ranks, settings)
        self.compression = Compression(policy, self.backend, ranks, settings)

    def step(self, lr: float) -> float:
        """Clip and apply the gradient, unless it is not finite. Returns its norm before clipping."""
        norm = self.backend.step(lr, self.compression.sync)
        self._policy.weights_changed()
        self.nonfinite_streak = 0 if math.isfinite(norm) else self.nonfinite_streak + 1
        if self.nonfinite_streak >= MAX_NONFINITE_STREAK:
            raise Diverged(
                f"{self.nonfinite_streak} gradients in a row were not finite; "
                f"lower {self._prefix.rstrip('_') or 'train'}.lr and start again"
            )
        self.updates += not self.nonfinite_streak
        self._norms.append(norm)
        return norm

    def report(self, step: int) -> Metrics:
        """On the updates since the last report."""
        norms, self._norms = self._norms, []
        if dropped := sum(not math.isfinite(norm) for norm in norms):
            whose = self._prefix.replace("_", " ")
            log.warning(f"step {step}: {dropped} of {len(norms)} {whose}gradients were not finite, and were dropped")
        return {"grad_norm": fmean(norms), "updates/nonfinite": dropped} | self.compression.end_step()

    @property
    def counts(self) -> dict[str, int]:
        """Its fields of `Progress`."""
        return {f"{self._prefix}updates": self.updates, f"{self._prefix}nonfinite_streak": self.nonfinite_streak}

    def save(self, folder: Path) -> list[Path]:
        """Write this rank's files. Replicas hold the same weights and moments, and take turns with them."""
        ranks, shapes = self.ranks, self.backend.shapes

        def rows(kind: str, suffix: str = "") -> list[tuple[str, torch.Tensor, int]]:
            return [
                (name + suffix, held, row_span(shapes[name][0], ranks.shards.index, ranks.shards.size).start)
                for turn, (name, held) in enumerate(self.backend.state(kind))
                if turn % ranks.replicas.size == ranks.replicas.index
            ]

        moments = [piece for kind in STATE[1:] if self.updates for piece in rows(kind, f"/{kind}")]
        files = {WEIGHTS: rows(STATE[0]), MOMENTS: moments, COMPRESSION: list(self.compression.save())}
        suffix = f"-{ranks.rank:05d}" if ranks.size > 1 else ""
        paths = {
            folder / f"{self._prefix}{name}{suffix}.safetensors": pieces for name, pieces in files.items() if pieces
        }
        ranks.together(lambda: list(map(write_pieces, paths, paths.values())))
        return list(paths)

    def load(self, checkpoint: Checkpoint) -> None:
        weights, moments, state = (checkpoint.paths(self._prefix + kind) for kind in (WEIGHTS, MOMENTS, COMPRESSION))
        if self._prefix and not weights:  # a branch from a run without a critic
            return
        self.updates, self.nonfinite_streak = (getattr(checkpoint.progress, name) for name in self.counts)
        ranks, names = self.ranks, [path.name for path in weights + moments + state]
        self._policy.weights_changed()
        ranks.together(lambda: checkpoint.verify(names[ranks.rank :: ranks.size]))
        with Pieces(weights + moments) as pieces, torch.no_grad():
            _check_shapes(checkpoint, pieces, self.backend.shapes)
            self.backend.restore(
                lambda kind, name, rows: pieces.read(name if kind == STATE[0] else f"{name}/{kind}", rows), self.updates
            )
        saved, own = checkpoint.settings.get("compress", {}), self._settings.compress.model_dump(mode="json")
        if saved == own or (self._prefix and saved.get("gradients") == own["gradients"]):  # not in a branch
            with Pieces(state) as pieces:
                self.compression.restore(pieces)


@torch.no_grad()
def load_trained(checkpoint: Checkpoint, weights: Tensors | dict[str, torch.nn.Parameter]) -> None:
    """Whole weights, from a checkpoint of any number of ranks."""
    checkpoint.verify([path.name for path in checkpoint.paths(WEIGHTS)])
    with Pieces(checkpoint.paths(WEIGHTS)) as pieces:
        _check_shapes(checkpoint, pieces, {name: weight.shape for name, weight in weights.items()})
        for name, weight in weights.items():
            weight.copy_(pieces.read(name))


def _check_shapes(checkpoint: Checkpoint, pieces: Pieces, shapes: dict[str, torch.Size]) -> None:
    saved = {name: pieces.shape(name) for name in pieces.names if "/" not in name}
    if differing := saved.items() ^ {name: tuple(shape) for name, shape in shapes.items()}.items():
        raise InputError(
            f"{checkpoint.path} trained other weights than these settings do, such as {min(differing)[0]}; "
            "keep its model.trainable, model.freeze_vision and model.lora"
        )
