"""The delayed anchor: now and then a dense gradient, of an earlier mini-batch on the weights that sampled it.

M ← β M + (1 - β) G_anchor
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from reelrl.compress.saved import Piece, Share
from reelrl.compress.schedule import Fire, Schedule
from reelrl.config.schema import AnchorSettings
from reelrl.distributed.checkpoint_shards import Pieces
from reelrl.models.work import Work, restore_works, save_works
from reelrl.parallel.backend import Tensors
from reelrl.parallel.masters import Masters


class Anchor:
    def __init__(self, settings: AnchorSettings, backend: Masters, share: Share, matrices: list[str]) -> None:
        self._settings, self._backend, self._share, self._matrices = settings, backend, share, matrices
        self._schedule = Schedule(settings)
        self._snapshots: dict[int, Tensors] = {}
        self._batches: dict[int, list[Work]] = {}
        self.memory: Tensors = {}  # M, in host memory; empty while it is 0
        self.counts = Counter[str](fires=0, stale=0, fallbacks=0, projections=0)

    def _copy(self) -> Tensors:
        return {name: master.to("cpu", copy=True) for name, master in self._backend.masters.items()}

    def begin_step(self, ticks: range) -> None:
        self._step_start, settings = ticks.start, self._settings
        if any(self._schedule.is_replayed(t) or not (t % settings.cadence or self._schedule.kept) for t in ticks):
            self._snapshots[ticks.start] = self._copy()

    def tick(self, tick: int, batch: list[Work], replay: Callable[[list[Work]], None]) -> None:
        """Before the tick's own passes. `replay` runs a mini-batch's dense backward passes."""
        self._batches[tick] = [work.for_replay() for work in batch]
        if fire := self._schedule.advance(tick, self._step_start):
            self._fire(fire, replay)
        self._batches = {kept: self._batches[kept] for kept in self._schedule.kept}

    def end_step(self) -> None:
        self._snapshots = {tick: self._snapshots[tick] for tick in sorted(self._schedule.snapshots)}

    def _fire(self, fire: Fire, replay: Callable[[list[Work]], None]) -> None:
        current = self._copy()
        self._load(self._snapshots[fire.snapshot], fire)
        replay(self._batches[fire.batch])
        gradients = self._backend.take_gradients()
        self._load(current)
        gradients = {name: gradients[name] for name in self._matrices}
        self._share.ranks.replicas.sum(list(gradients.values()))
        if all(self._share.ranks.shards.gather(all(bool(g.isfinite().all()) for g in gradients.values()))):
            for name, gradient in gradients.items():
                memory = self.memory[name] if name in self.memory else torch.zeros_like(gradient, device="cpu")
                self.memory[name] = memory.lerp_(gradient.cpu(), 1 - self._settings.beta)
        looks_ahead = self._settings.lookahead != "none"
        self.counts.update(["fires", "projections" if fire.earlier else "fallbacks" if looks_ahead else "stale"])

    def _load(self, weights: Tensors, fire: Fire | None = None) -> None:
        for name, master in self._backend.masters.items():
            if fire and fire.earlier and name in self._matrices:
                master.copy_(weights[name] + fire.reach * (weights[name] - self._snapshots[fire.earlier][name]))
            else:
                master.copy_(weights[name])
        self._backend.publish()

    def save(self) -> tuple[dict[str, Any], Iterator[Piece]]:
        batches = {
            tick: save_works(works, f"batch/{tick}/{self._share.ranks.rank}") for tick, works in self._batches.items()
        }

        def pieces() -> Iterator[Piece]:
            yield from self._share.pieces("memory", self.memory)
            for tick, weights in self._snapshots.items():
                yield from self._share.pieces(f"snapshot/{tick}", weights)
            yield from ((name, tensor, 0) for _, tensors in batches.values() for name, tensor in tensors.items())

        schedule = {"kept": list(self._schedule.kept.items()), "used": self._schedule.used, "counts": self.counts}
        return schedule | {"batches": {str(tick): facts for tick, (facts, _) in batches.items()}}, pieces()

    def restore(self, by_rank: list[dict[str, Any]], pieces: Pieces) -> None:
        ranks, saved = self._share.ranks, by_rank[0]
        self._schedule = Schedule(self._settings, dict(saved["kept"]), saved["used"])
        self.counts, self.memory = Counter(saved["counts"]), self._share.read(pieces, "memory")
        self._snapshots = {
            tick: self._share.read(pieces, f"snapshot/{tick}") for tick in sorted(self._schedule.snapshots)
        }
        for tick in self._schedule.kept:
            inherited = (facts["batches"][str(tick)] for facts in by_rank[ranks.rank :: ranks.size])
            self._batches[tick] = [work for facts in inherited for work in restore_works(facts, pieces.read)]
