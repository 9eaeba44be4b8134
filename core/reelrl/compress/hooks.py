"""Plug compression into the trainer's hooks. With everything off, they only sum and count the gradients."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reelrl.algo.losses import policy_gradient
from reelrl.batching.examples import Example
from reelrl.batching.micro_batch import LogprobOptions, MiniBatch
from reelrl.compress.activations import ActivationCompression
from reelrl.compress.anchor import Anchor
from reelrl.compress.merger import merge
from reelrl.compress.powersgd import PowerSgd
from reelrl.compress.projector import Projector
from reelrl.compress.sharding import RowSharding
from reelrl.config.schema import CompressSettings
from reelrl.distributed.checkpoint_shards import Shard, ShardReader
from reelrl.errors import InputError
from reelrl.models.policy import Policy
from reelrl.trainer.backend import Tensors
from reelrl.trainer.hooks import TrainerHooks
from reelrl.trainer.masters import AdamWBackend
from reelrl.trainer.trainer import Trainer


class CompressionHooks(TrainerHooks):
    """These hooks run whichever of PowerSGD, the activation codec, the anchor and the merger the settings turn on."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.ranks)
        policy, backend, compress = trainer.policy, trainer.backend, trainer.settings.compress
        self._trainer, self._settings = trainer, compress
        self._step = self._optimizer_step = 0
        self._counts = Counter[str]()
        has_codec = compress.activations.method != "none"
        self._activations = ActivationCompression(policy, compress.activations) if has_codec else None
        self._projector = self._activations.projector if self._activations else None
        self.share_replies = not has_codec  # the mask differs between samples, and the projector counts each one
        self._powersgd = self._anchor = None
        if isinstance(backend, AdamWBackend):
            sharding = RowSharding(trainer.ranks, backend.optimizer.spans)
            factor_dtype = torch.bfloat16 if compress.gradients.factor_dtype == "bfloat16" else None
            powersgd = partial(PowerSgd, sharding=sharding, seed=trainer.settings.train.seed, factor_dtype=factor_dtype)
            if compress.gradients.method == "powersgd":
                gradients = compress.gradients
                self._powersgd = powersgd(backend.shapes, rank=gradients.rank, error_decay=gradients.error_decay)
            if compress.anchor.enabled:
                self._matrices, rank = _block_matrices(trainer), compress.anchor.rank
                shapes = {name: backend.shapes[name] for name in self._matrices}
                # What one replay leaves out would be stale by the next, so it is not fed back.
                own = powersgd(shapes, rank=rank, error_decay=0) if rank else None
                self._anchor = Anchor(compress.anchor, backend, sharding, self._matrices, own)
        self._anchor_owns_q = compress.anchor.enabled and compress.anchor.owns_q

    def begin_step(self, step: int, mini_batches: Sequence[MiniBatch], epochs: int) -> None:
        """Let the anchor take its snapshot, and fit a new projector to a dense pass over the step's data."""
        count = len(mini_batches) * epochs
        self._step, self._optimizer_step, self._counts = step, (step - 1) * count, Counter()
        if self._anchor:
            self._anchor.begin_step(range(self._optimizer_step + 1, self._optimizer_step + count + 1))
        if self._activations and self._projector and not self._projector.is_fitted:
            with self._activations.hooked(self._trainer.policy, step, compress=False, observe=True):
                self._trainer.compute_logprobs([batch for each in mini_batches for batch in each.micro_batches])
            self._refit(self._projector)
            self._activations.counts["dense"] = 0

    def _refit(self, projector: Projector) -> None:
        world, before = self._ranks.world, self._ranks.world.bytes_summed
        self._counts["refits"] += projector.refit(world)
        self._counts["sent"] += (world.bytes_summed - before) * (self._ranks.replicas.size > 1)

    @property
    def _is_clean(self) -> bool:
        """Return whether this step runs without the codec."""
        cadence = self._settings.activations.clean_cadence
        return cadence > 0 and self._step % cadence == 0

    @property
    def scores_like_training(self) -> bool:
        settings = self._settings.activations
        return settings.method != "mask" or settings.mask_recompute or self._is_clean

    def scoring(self, policy: Policy) -> AbstractContextManager[None]:
        return self._hooked(policy, compress=self.scores_like_training and not self._is_clean, observe=False)

    @contextmanager
    def training(self, mini_batch: MiniBatch) -> Iterator[None]:
        """Run the anchor's replay if one is due, and then apply the codec to the mini-batch's passes."""
        self._optimizer_step += 1
        policy = self._trainer.policy
        if self._anchor:
            counts = self._activations.counts if self._activations else Counter()
            dense, sent = counts["dense"], self._ranks.replicas.bytes_summed
            with self._hooked(policy, compress=False, observe=self._anchor_owns_q):
                self._anchor.before_optimizer_step(self._optimizer_step, mini_batch.examples, self._replay)
            counts["dense"] = dense  # a run without compression has no anchor
            self._counts["anchor_sent"] += self._ranks.replicas.bytes_summed - sent
        with self._hooked(policy, compress=not self._is_clean, observe=not self._anchor_owns_q):
            yield

    def _replay(self, examples: Sequence[Example]) -> None:
        """Compute the anchor's gradient: -A log π with the main loss's weights, and no ratio or clip."""
        options = LogprobOptions(self._trainer.settings.rollout.temperature)
        self._trainer.accumulate_gradients(self._trainer.pack(examples, options).micro_batches, policy_gradient)

    def _hooked(self, policy: Policy, *, compress: bool, observe: bool) -> AbstractContextManager[None]:
        if not self._activations:
            return nullcontext()
        return self._activations.hooked(policy, self._step, compress=compress, observe=observe)

    def reduce_gradients(self, gradients: Tensors) -> None:
        """Sum the gradients over the replicas, compressed as the settings say, and run the merger if it is due."""
        replicas, method, merger = self._ranks.replicas, self._settings.gradients.method, self._settings.merger
        before = replicas.bytes_summed
        if self._powersgd:
            self._powersgd.sync(gradients)
        else:
            replicas.all_reduce(list(gradients.values()), torch.bfloat16 if method == "bf16" else None)
        self._counts["sent"] += replicas.bytes_summed - before
        self._counts["dense"] += sum(gradient.nbytes for gradient in gradients.values()) * (replicas.size > 1)
        if self._anchor and merger.method == "signed_ema" and self._optimizer_step % merger.cadence == 0:
            ema = self._anchor.gradient_ema
            unchanged = merge(gradients, ema, self._matrices, merger.alpha, self._ranks.shards)
            self._counts.update(merged=len(self._matrices) - unchanged, unmerged=unchanged)

    def end_step(self) -> dict[str, float]:
        """Refit the projector only now, so that all of a step's passes see the same one, and return the metrics."""
        counts = self._counts
        if self._projector:
            self._refit(self._projector)
        sent, dense, anchor = map(
            sum,
            zip(
                *self._ranks.shards.all_gather_object([counts[key] for key in ("sent", "dense", "anchor_sent")]),
                strict=True,
            ),
        )
        metrics = {"comm/bytes_sent": sent + anchor, "comm/bytes_dense": dense}
        if self._anchor:
            self._anchor.end_step()
            metrics |= {"comm/bytes_anchor": anchor} | {f"anchor/{k}": n for k, n in self._anchor.counts.items()}
        if self._settings.merger.method != "none":
            metrics |= {"merger/merged": counts["merged"], "merger/fallbacks": counts["unmerged"]}
        if self._projector:
            metrics["activations/refits"] = counts["refits"]
        return metrics | (self._activation_metrics(self._activations) if self._activations else {})

    def _activation_metrics(self, activations: ActivationCompression) -> dict[str, float]:
        """Return the codec's metrics over all ranks, and reset its counts."""
        totals = Counter[str]()
        for counts in self._ranks.world.all_gather_object(
            {key: float(value) for key, value in activations.counts.items()}
        ):
            totals.update(counts)
        activations.counts.clear()
        kinds = [kind for kind in ("text", "visual") if totals[f"tokens/{kind}"]]
        return {
            "activations/clean": int(self._is_clean),
            "activations/modelled_bytes": int(totals["bytes"]),
            "activations/modelled_bytes_dense": int(totals["dense"]),
        } | {f"activations/error/{kind}": totals[f"error/{kind}"] / totals[f"tokens/{kind}"] for kind in kinds}

    def device_tensors(self) -> Iterable[Tensor]:
        return self._powersgd.errors.values() if self._powersgd else ()

    def state(self) -> Iterator[Shard]:
        """Yield this rank's tensors, and a JSON record under the name `facts/RANK`. With no state, yield nothing."""
        ranks = self._ranks
        record: dict[str, Any] = {"replicas": ranks.replicas.size, "shards": ranks.shards.size}
        if self._powersgd:
            yield from self._powersgd.save()
        if self._projector and self._projector.is_fitted and not ranks.rank:
            yield from ((f"projector/{block}", basis, 0) for block, basis in self._projector.bases.items())
        if self._anchor:
            record["anchor"], shards = self._anchor.save()
            yield from shards
            yield from self._anchor.powersgd.save("anchor/") if self._anchor.powersgd else ()
        if self._powersgd or self._projector or self._anchor:
            yield f"facts/{ranks.rank}", torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8), 0

    def load_state(self, reader: ShardReader, saved_settings: dict[str, Any]) -> None:
        """Restore the state, unless this run is a branch with other settings. A critic has only `gradients`."""
        saved = CompressSettings.model_validate(saved_settings.get("compress", {}))  # newer settings get defaults
        is_same = saved == self._settings or (self._trainer.prefix and saved.gradients == self._settings.gradients)
        count = sum(name.startswith("facts/") for name in reader.names)
        if not (is_same and count):
            return
        records = [json.loads(reader.read(f"facts/{rank}").numpy().tobytes()) for rank in range(count)]
        if self._powersgd:
            self._powersgd.restore(reader, records[0]["replicas"], records[0]["shards"])
        if self._projector and any(name.startswith("projector/") for name in reader.names):
            bases = self._projector.bases
            self._projector.bases = {block: reader.read(f"projector/{block}").to(old) for block, old in bases.items()}
            self._projector.is_fitted = True
        if self._anchor:
            self._anchor.restore([record["anchor"] for record in records], reader, self._trainer.policy.family)
            if self._anchor.powersgd:
                self._anchor.powersgd.restore(reader, records[0]["replicas"], records[0]["shards"], "anchor/")


def _block_matrices(trainer: Trainer) -> list[str]:
    """Return the names of the trained matrices in the language model's blocks."""
    policy, shapes = trainer.policy, trainer.backend.shapes
    prefix = next(name for name, module in policy.model.named_modules() if module is policy.blocks)
    if not (names := [name for name, shape in shapes.items() if name.startswith(f"{prefix}.") and len(shape) == 2]):
        raise InputError(
            "the anchor corrects the language model's blocks, and none of them trains; widen model.trainable"
        )
    return names
