"""All that the training loop knows of compression. With everything off it hooks, allocates and draws nothing."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from reelrl.compress.activations import Activations
from reelrl.compress.anchor import Anchor
from reelrl.compress.merger import merge
from reelrl.compress.powersgd import PowerSgd
from reelrl.compress.saved import Piece, Share
from reelrl.config import Settings
from reelrl.distributed.checkpoint_shards import Pieces
from reelrl.distributed.ranks import Ranks
from reelrl.errors import InputError
from reelrl.models.model import Policy
from reelrl.models.work import Work
from reelrl.parallel.backend import Backend, Tensors
from reelrl.parallel.masters import Masters


class Compression:
    def __init__(self, policy: Policy, backend: Backend, ranks: Ranks, settings: Settings) -> None:
        self._policy, self._ranks, self._settings = policy, ranks, (compress := settings.compress)
        self._step = self._tick = 0
        self._counts = Counter[str]()
        self._activations = Activations(policy, compress.activations) if compress.activations.method != "none" else None
        self._projector = self._activations.projector if self._activations else None
        self.powersgd = self._anchor = None
        if isinstance(backend, Masters):
            share = Share(ranks, backend.spans)
            if compress.gradients.method == "powersgd":
                self.powersgd = PowerSgd(backend.shapes, share, compress.gradients.rank, settings.train.seed)
            if compress.anchor.enabled:
                self._matrices = _block_matrices(policy, backend)
                self._anchor = Anchor(compress.anchor, backend, share, self._matrices)
        self._anchor_owns_q = compress.anchor.enabled and compress.anchor.owns_q

    def begin_step(self, step: int, ticks: int, dense_pass: Callable[[], object]) -> None:
        """`dense_pass` runs the step's rows forward, for a projector that has not been fitted yet."""
        self._step, self._tick, self._counts = step, (step - 1) * ticks, Counter()
        if self._anchor:
            self._anchor.begin_step(range(self._tick + 1, self._tick + ticks + 1))
        if self._activations and self._projector and not self._projector.is_fitted:
            with self._activations.hooked(self._policy, step, compress=False, observe=True):
                dense_pass()
            self._counts["refits"] += self._projector.refit(self._ranks.world)
            self._activations.counts["dense"] = 0

    @property
    def changes_passes(self) -> bool:
        """Whether a training pass can differ from sampling's, by a codec or by the anchor's swap of the weights."""
        return bool(self._activations or self._anchor)

    @property
    def _is_clean(self) -> bool:
        cadence = self._settings.activations.clean_cadence
        return cadence > 0 and self._step % cadence == 0

    @property
    def scores_alike(self) -> bool:
        """Whether old log-probs see the model as the training pass does, so that its own can stand in for them."""
        settings = self._settings.activations
        return settings.method != "mask" or settings.mask_recompute or self._is_clean

    def scoring(self, policy: Policy) -> AbstractContextManager[None]:
        """For old and reference log-probs."""
        return self._hooked(policy, compress=self.scores_alike and not self._is_clean, observe=False)

    def training(self) -> AbstractContextManager[None]:
        return self._hooked(self._policy, compress=not self._is_clean, observe=not self._anchor_owns_q)

    def _hooked(self, policy: Policy, *, compress: bool, observe: bool) -> AbstractContextManager[None]:
        if not self._activations:
            return nullcontext()
        return self._activations.hooked(policy, self._step, compress=compress, observe=observe)

    def begin_tick(self, batch: list[Work], replay: Callable[[list[Work]], None]) -> None:
        self._tick += 1
        if self._anchor:
            counts = self._activations.counts if self._activations else Counter()
            dense, sent = counts["dense"], self._ranks.replicas.bytes_summed
            with self._hooked(self._policy, compress=False, observe=self._anchor_owns_q):
                self._anchor.tick(self._tick, batch, replay)
            counts["dense"] = dense  # a run without compression has no anchor
            self._counts["anchor_sent"] += self._ranks.replicas.bytes_summed - sent

    def sync(self, gradients: Tensors) -> None:
        """From this replica's part of the gradient to the one that all will apply."""
        replicas, method, merger = self._ranks.replicas, self._settings.gradients.method, self._settings.merger
        before = replicas.bytes_summed
        if self.powersgd:
            self.powersgd.sync(gradients)
        else:
            replicas.sum(list(gradients.values()), torch.bfloat16 if method == "bf16" else None)
        self._counts["sent"] += replicas.bytes_summed - before
        self._counts["dense"] += sum(gradient.nbytes for gradient in gradients.values()) * (replicas.size > 1)
        if self._anchor and merger.method == "signed_ema" and self._tick % merger.cadence == 0:
            unchanged = merge(gradients, self._anchor.memory, self._matrices, merger.alpha, self._ranks.shards)
            self._counts.update(merged=len(self._matrices) - unchanged, unmerged=unchanged)

    def end_step(self) -> dict[str, float]:
        """Q changes only here, so that a step's old log-probs and its updates see the same one. Returns metrics."""
        counts = self._counts
        sent, dense, anchor = map(
            sum, zip(*self._ranks.shards.gather([counts[key] for key in ("sent", "dense", "anchor_sent")]), strict=True)
        )
        metrics = {"comm/bytes_sent": sent + anchor, "comm/bytes_dense": dense}
        if self._anchor:
            self._anchor.end_step()
            metrics |= {"comm/bytes_anchor": anchor} | {f"anchor/{k}": n for k, n in self._anchor.counts.items()}
        if self._settings.merger.method != "none":
            metrics |= {"merger/merged": counts["merged"], "merger/fallbacks": counts["unmerged"]}
        if self._projector:
            metrics["activations/refits"] = counts["refits"] + self._projector.refit(self._ranks.world)
        return metrics | (self._activation_metrics(self._activations) if self._activations else {})

    def _activation_metrics(self, activations: Activations) -> dict[str, float]:
        totals = Counter[str]()
        for counts in self._ranks.world.gather({key: float(value) for key, value in activations.counts.items()}):
            totals.update(counts)
        activations.counts.clear()
        kinds = [kind for kind in ("text", "visual") if totals[f"tokens/{kind}"]]
        return {
            "activations/clean": int(self._is_clean),
            "activations/modelled_bytes": int(totals["bytes"]),
            "activations/modelled_bytes_dense": int(totals["dense"]),
        } | {f"activations/error/{kind}": totals[f"error/{kind}"] / totals[f"tokens/{kind}"] for kind in kinds}

    def save(self) -> Iterator[Piece]:
        """This rank's part of a checkpoint; nothing if there is no state."""
        ranks = self._ranks
        facts: dict[str, Any] = {"replicas": ranks.replicas.size, "shards": ranks.shards.size}
        if self.powersgd:
            yield from self.powersgd.save()
        if self._projector and self._projector.is_fitted and not ranks.rank:
            yield from ((f"projector/{block}", basis, 0) for block, basis in self._projector.bases.items())
        if self._anchor:
            facts["anchor"], pieces = self._anchor.save()
            yield from pieces
        if self.powersgd or self._projector or self._anchor:
            yield f"facts/{ranks.rank}", torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8), 0

    def restore(self, pieces: Pieces) -> None:
        count = sum(name.startswith("facts/") for name in pieces.names)
        if not (facts := [json.loads(pieces.read(f"facts/{rank}").numpy().tobytes()) for rank in range(count)]):
            return
        if self.powersgd:
            self.powersgd.restore(pieces, facts[0]["replicas"], facts[0]["shards"])
        if self._projector and any(name.startswith("projector/") for name in pieces.names):
            bases = self._projector.bases
            self._projector.bases = {block: pieces.read(f"projector/{block}").to(old) for block, old in bases.items()}
            self._projector.is_fitted = True
        if self._anchor:
            self._anchor.restore([found["anchor"] for found in facts], pieces)


def _block_matrices(policy: Policy, backend: Backend) -> list[str]:
    prefix = next(name for name, module in policy.model.named_modules() if module is policy.blocks)
    if not (names := [n for n, shape in backend.shapes.items() if n.startswith(f"{prefix}.") and len(shape) == 2]):
        raise InputError(
            "the anchor guides the language model's blocks, and none of them trains; widen model.trainable"
        )
    return names
