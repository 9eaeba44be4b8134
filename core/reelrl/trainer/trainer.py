"""The Trainer runs forward and backward passes over mini-batches, and takes optimizer steps."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from reelrl.algo.losses import LossFn, LossInputs
from reelrl.batching.micro_batch import MicroBatch, MiniBatch
from reelrl.batching.packing import padding_batch
from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.errors import Diverged, InputError
from reelrl.models.flops import FlopCounter
from reelrl.models.policy import Policy
from reelrl.runs.folder import Metrics
from reelrl.trainer.backend import Backend, OptimizerConfig
from reelrl.trainer.hooks import TrainerHooks
from reelrl.trainer.masters import WholeWeights
from reelrl.trainer.passes import plan_passes
from reelrl.trainer.runner import ModelRunner

MAX_NONFINITE_STREAK = 3
log = logging.getLogger(__name__)


class Trainer(ModelRunner):
    """A Trainer owns one model's weights and optimizer. All ranks have to call its methods together.

    Nothing is read from the device during the passes. The gradient's norm is read once in each optimizer step, and
    the other metrics once in `end_step`.
    """

    def __init__(self, policy: Policy, ranks: Ranks, settings: Settings, prefix: str = "") -> None:
        """Shard the policy as the settings say. `prefix` sets a second trainer's files and counts apart."""
        super().__init__(policy, settings, ranks)
        self.prefix, self.nonfinite_streak = prefix, 0
        self.users_loss: str | None = None  # its setting, file and line, as the first suspect if the run diverges
        if ranks.sequence.size > 1 and not policy.shared_prefix:
            raise InputError(f"model.path: {policy.source.name} runs its own attention; set parallel.sequence=1")
        self._count_flops, self._flops = FlopCounter(policy), 0.0
        self.backend = _make_backend(policy, ranks, settings)
        self.hooks = TrainerHooks(ranks)
        self._sums: dict[str, Tensor] = {}
        self._tokens, self._norms = 0, list[float]()

    def forward_backward(self, mini_batch: MiniBatch, loss_fn: LossFn) -> MiniBatch:
        """Accumulate the mini-batch's gradient, and return it with its old log-probs.

        A micro-batch whose `old_logprobs` is None is on-policy, and gets this pass's detached log-probs.
        """
        with self.hooks.training(mini_batch):
            results = self.accumulate_gradients(mini_batch.micro_batches, loss_fn)
        for batch, sums in results:
            self._sums |= {name: self._sums.get(name, 0) + value for name, value in sums.items()}
            self._tokens += sum(batch.lengths)
            self._flops += self._count_flops(batch)
        return replace(mini_batch, micro_batches=tuple(batch for batch, _ in results))

    def accumulate_gradients(
        self, batches: Sequence[MicroBatch], loss_fn: LossFn
    ) -> list[tuple[MicroBatch, dict[str, Tensor]]]:
        """Run one forward and one backward pass for each micro-batch, without hooks. Return each with its sums."""
        results = []
        for each in plan_passes(self.policy, self.ranks, batches, at_least=1):
            logprobs, entropy = self.policy(each.inputs)
            if batch := each.own:
                old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
                losses, metrics = loss_fn(logprobs, _loss_inputs(batch, old, entropy))
                loss = (losses * batch.loss_weights).sum()
                sums = {name: values.detach().double().sum() for name, values in {**metrics, "loss": loss}.items()}
                results.append((replace(batch, old_logprobs=old), sums))
            else:
                loss = logprobs.sum()  # This is 0, since padding has no labels, and another rank's go to that rank.
            if loss.requires_grad:  # it does not for text, where only the vision tower trains
                self.backend.backward(loss, each.is_last)
        return results

    def optimizer_step(self, lr: float) -> float:
        """Clip and apply the gradient, unless it is not finite, and return its norm before clipping."""
        norm = self.backend.step(lr, self.hooks.reduce_gradients)
        self.nonfinite_streak = 0 if math.isfinite(norm) else self.nonfinite_streak + 1
        if self.nonfinite_streak >= MAX_NONFINITE_STREAK:
            suspect = f"check that {self.users_loss} and its gradient stay finite, or " if self.users_loss else ""
            raise Diverged(
                f"{self.nonfinite_streak} gradients in a row were not finite; {suspect}"
                f"lower {self.prefix.rstrip('_') or 'train'}.lr and start again"
            )
        self.updates += not self.nonfinite_streak
        self._norms.append(norm)
        return norm

    def end_step(self, step: int) -> Metrics:
        """Return the step's metrics over all ranks: the loss per optimizer step, and the loss's metrics per token."""
        values = torch.stack(list(self._sums.values())).tolist() if self._sums else []
        totals, tokens, norms = Counter[str](), 0, self._norms
        for sums, count in self.ranks.world.all_gather_object(
            (dict(zip(self._sums, values, strict=True)), self._tokens)
        ):
            totals.update(sums)
            tokens += count
        self._sums, self._tokens, self._norms = {}, 0, []
        if dropped := sum(not math.isfinite(norm) for norm in norms):
            whose = self.prefix.replace("_", " ")
            log.warning(f"step {step}: {dropped} of {len(norms)} {whose}gradients were not finite, and were dropped")
        metrics = {name: total / max(1, tokens) for name, total in totals.items()}
        metrics |= {"loss": totals["loss"] / len(norms), "grad_norm": fmean(norms), "updates/nonfinite": dropped}
        return metrics | self.hooks.end_step()

    def take_flops(self) -> float:
        """Return the floating-point operations of this rank's training passes since the last call."""
        flops, self._flops = self._flops, 0.0
        return flops

    def compute_logprobs(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        logprobs = super().compute_logprobs(batches)
        self.backend.release_weights()
        return logprobs

    @property
    def _shares_replies(self) -> bool:
        return self.hooks.share_replies

    def _full_tensor(self, weight: Tensor) -> Tensor:
        return self.backend.full_tensor(weight)

    def device_tensors(self) -> Iterable[Tensor]:
        plain = [weight for weight in self.policy.parameters() if type(weight) is torch.nn.Parameter]
        return [*plain, *self.backend.device_tensors(), *self.hooks.device_tensors()]


def _loss_inputs(batch: MicroBatch, old_logprobs: Tensor, entropy: Tensor | None) -> LossInputs:
    return LossInputs(
        episode=batch.episode,
        advantages=batch.advantages,
        rollout_logprobs=batch.rollout_logprobs,
        old_logprobs=old_logprobs,
        ref_logprobs=batch.ref_logprobs,
        entropy=entropy,
        old_values=batch.old_values,
        returns=batch.returns,
    )


@torch.no_grad()
def _check_that_all_blocks_run(policy: Policy) -> None:
    """Refuse a model that skips blocks for text, as Mllama does, since ranks would call other collectives."""
    ran = set[torch.nn.Module]()
    with ExitStack() as stack:
        for block in policy.blocks:
            stack.enter_context(block.register_forward_pre_hook(lambda block, _: ran.add(block)))
        policy(padding_batch(policy.tree_options(), policy.device))
    if len(ran) < len(policy.blocks):
        raise InputError(
            f"model.path: {policy.source.name} skips some of its blocks for rows without media, and so can't be "
            "sharded; set parallel.backend=fsdp2, and parallel.replicas to the number of ranks"
        )


def _make_backend(policy: Policy, ranks: Ranks, settings: Settings) -> Backend:
    train, offload = settings.train, settings.model.offload_optimizer
    adam = OptimizerConfig(train.betas, train.weight_decay, train.max_grad_norm)
    if ranks.shards.size == 1:
        return WholeWeights(dict(policy.trainable_weights()), adam, offload)
    _check_that_all_blocks_run(policy)
    if settings.parallel.backend == "fsdp2":
        from reelrl.trainer.fsdp import Fsdp

        return Fsdp(policy, ranks.shards, adam, offload)
    from reelrl.trainer.zero import Zero

    return Zero(policy, ranks.shards, adam, int(settings.parallel.backend[-1]))
