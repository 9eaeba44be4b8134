"""The anchor keeps a moving average M of gradients from passes without the codec, for the merger to correct by.

Every few optimizer steps it replays an earlier mini-batch, on the weights that sampled it:

    M ← β M + (1 - β) G_anchor

Variables called `now` or `when` are optimizer steps, counted from 1.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from reelrl.batching.examples import Example
from reelrl.compress.powersgd import PowerSgd
from reelrl.compress.saved_examples import load_examples, save_examples
from reelrl.compress.schedule import AnchorSchedule, Replay
from reelrl.compress.sharding import RowSharding
from reelrl.config.schema import AnchorSettings
from reelrl.distributed.checkpoint_shards import Shard, ShardReader
from reelrl.models.families import Family
from reelrl.trainer.backend import Tensors
from reelrl.trainer.masters import AdamWBackend

Backward = Callable[[Sequence[Example]], None]  # runs a mini-batch's dense forward and backward passes


class Anchor:
    """The Anchor stores mini-batches and snapshots of the weights in host memory until their replay is due."""

    def __init__(
        self,
        settings: AnchorSettings,
        backend: AdamWBackend,
        sharding: RowSharding,
        matrices: list[str],
        powersgd: PowerSgd | None = None,
    ) -> None:
        """With `powersgd`, the anchor's gradient is compressed between the replicas."""
        self._settings, self._backend, self._sharding, self._matrices = settings, backend, sharding, matrices
        self._optimizer, self.powersgd = backend.optimizer, powersgd
        self._schedule = AnchorSchedule(settings)
        self._snapshots: dict[int, Tensors] = {}
        self._batches: dict[int, Sequence[Example]] = {}
        self.gradient_ema: Tensors = {}  # M; empty while it is 0
        self.counts = Counter[str](fires=0, stale=0, fallbacks=0, projections=0)

    def _copy_weights(self) -> Tensors:
        """Copy this rank's master weights to host memory."""
        return {name: master.to("cpu", copy=True) for name, master in self._optimizer.masters.items()}

    def begin_step(self, optimizer_steps: range) -> None:
        """Snapshot the weights that sampled this step's rollouts, if a replay will need them."""
        self._step_start, schedule, cadence = optimizer_steps.start, self._schedule, self._settings.cadence
        if any(schedule.is_replayed(now) or not (now % cadence or schedule.pending) for now in optimizer_steps):
            self._snapshots[optimizer_steps.start] = self._copy_weights()

    def before_optimizer_step(self, now: int, examples: Sequence[Example], backward: Backward) -> None:
        """Store this mini-batch if it is needed later, and run the replay that is due, before its own passes."""
        self._batches[now] = examples
        if replay := self._schedule.advance(now, self._step_start):
            self._run(replay, backward)
        self._batches = {when: self._batches[when] for when in self._schedule.pending}

    def end_step(self) -> None:
        """Drop the snapshots that no later replay needs."""
        self._snapshots = {when: self._snapshots[when] for when in sorted(self._schedule.snapshots)}

    def _run(self, replay: Replay, backward: Backward) -> None:
        """Compute the replay's gradient on its snapshot, put the current weights back, and update M."""
        current, ranks = self._copy_weights(), self._sharding.ranks
        self._load_weights(self._snapshots[replay.snapshot], replay)
        backward(self._batches[replay.batch])
        gradients = self._backend.take_gradients()
        self._load_weights(current)
        gradients = {name: gradients[name] for name in self._matrices}
        if self.powersgd:
            self.powersgd.sync(gradients)
        else:
            ranks.replicas.all_reduce(list(gradients.values()))
        if all(ranks.shards.all_gather_object(all(bool(gradient.isfinite().all()) for gradient in gradients.values()))):
            for name, gradient in gradients.items():
                if name not in self.gradient_ema:
                    self.gradient_ema[name] = torch.zeros_like(gradient, device="cpu")
                self.gradient_ema[name].lerp_(gradient.cpu(), 1 - self._settings.beta)
        looks_ahead = self._settings.lookahead != "none"
        self.counts.update(["fires", "projections" if replay.earlier else "fallbacks" if looks_ahead else "stale"])

    def _load_weights(self, weights: Tensors, replay: Replay | None = None) -> None:
        """Load the weights into the model. For a replay with lookahead, the blocks' matrices are extrapolated."""
        for name, master in self._optimizer.masters.items():
            if replay and replay.earlier and name in self._matrices:
                trend = weights[name] - self._snapshots[replay.earlier][name]
                master.copy_(weights[name] + replay.extrapolation * trend)
            else:
                master.copy_(weights[name])
        self._optimizer.copy_to_model()

    def save(self) -> tuple[dict[str, Any], Iterator[Shard]]:
        """Return this rank's part of a checkpoint, as a JSON record and tensors."""
        rank = self._sharding.ranks.rank
        batches = {when: save_examples(examples, f"batch/{when}/{rank}") for when, examples in self._batches.items()}

        def shards() -> Iterator[Shard]:
            yield from self._sharding.shards("memory", self.gradient_ema)
            for when, weights in self._snapshots.items():
                yield from self._sharding.shards(f"snapshot/{when}", weights)
            yield from ((name, tensor, 0) for _, tensors in batches.values() for name, tensor in tensors.items())

        schedule = {"kept": list(self._schedule.pending.items()), "used": self._schedule.used, "counts": self.counts}
        return schedule | {"batches": {str(when): records for when, (records, _) in batches.items()}}, shards()

    def restore(self, by_rank: list[dict[str, Any]], reader: ShardReader, family: Family) -> None:
        """Load what `save` gave on each rank of a run that may have had another number of ranks."""
        ranks, saved = self._sharding.ranks, by_rank[0]
        self._schedule = AnchorSchedule(self._settings, dict(saved["kept"]), saved["used"])
        self.counts, self.gradient_ema = Counter(saved["counts"]), self._sharding.read(reader, "memory")
        self._snapshots = {
            when: self._sharding.read(reader, f"snapshot/{when}") for when in sorted(self._schedule.snapshots)
        }
        for when in self._schedule.pending:
            records = [record for own in by_rank[ranks.rank :: ranks.size] for record in own["batches"][str(when)]]
            self._batches[when] = load_examples(records, reader.read, family)
