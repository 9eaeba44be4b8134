"""Take one step of the real trainer on a run's largest micro-batch, and report what a rank would need for it."""

import gc
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from reelrl.algo.losses import POLICY_LOSSES, clipped, value_loss
from reelrl.algo.objective import whole_loss
from reelrl.batching.examples import Example
from reelrl.batching.micro_batch import LogprobOptions, MiniBatch, with_values
from reelrl.compress.hooks import CompressionHooks
from reelrl.config import Settings
from reelrl.distributed.layout import Launch
from reelrl.distributed.ranks import Ranks
from reelrl.dry_run.fake_cluster import SDPA, fake_cluster
from reelrl.dry_run.meta_device import MetaDevice
from reelrl.dry_run.stand_ins import stand_in_kernels
from reelrl.engines.scheduler import rehearse_sampling
from reelrl.models.families import Family, load_bare_family
from reelrl.models.kernels import Kernels
from reelrl.models.loading import choose_dtype
from reelrl.models.policy import Policy
from reelrl.models.source import ModelSource
from reelrl.models.value import ValueModel
from reelrl.trainer.reference import Reference
from reelrl.trainer.trainer import Trainer
from reelrl.types import Completion, Span

LOADING, ROLLOUT, SCORING, UPDATE, OPTIMIZER = "loading", "rollout", "log-probs", "update", "optimizer step"


@dataclass(frozen=True)
class DryRunPlan:
    """A DryRunPlan describes a run by its settings and sizes alone. Of the model, only config.json is read."""

    settings: Settings
    source: ModelSource
    launch: Launch
    prompt_tokens: int
    reply_tokens: int  # in all turns of an episode
    on_gpu: bool = True
    with_fla: bool = True


@dataclass(frozen=True)
class DryRunReport:
    """A DryRunReport has one rank's needs in bytes. They are computed, and leave out the allocator's own overhead."""

    peaks: dict[str, int]  # of the device's tensors, in each phase
    offloaded: int  # the most that was copied to host memory at one time
    micro_batch_tokens: int
    syncs: dict[str, int]  # how often each place made the host wait for the device during the passes
    stand_ins: tuple[str, ...]  # the kernels that did not run

    @property
    def peak(self) -> int:
        return max(self.peaks.values())


def dry_run(plan: DryRunPlan) -> DryRunReport:
    """Run the plan in this process, which must have no process group. Raise DeviceError for what a GPU would refuse."""
    device, settings = MetaDevice(), _meta_settings(plan)
    family = load_bare_family(plan.source)
    examples = example_batch(plan, family)  # out of the device's sight, since Qwen's positions need a model on `meta`
    with fake_cluster(plan.launch, settings.parallel, plan.on_gpu) as ranks, device.watching():
        device.begin(LOADING)
        step = Step(replace(plan, settings=settings), family, ranks, device)
        tokens = step.run(examples)
    syncs = {place: count for (phase, place), count in device.syncs.items() if phase in (SCORING, UPDATE)}
    return DryRunReport(device.peaks, device.host_peak, tokens, syncs, (*step.policy.kernels.names, SDPA))


def _meta_settings(plan: DryRunPlan) -> Settings:
    """Put the model on `meta`. The anchor is left out, since its pass is no larger than the step's own."""
    settings = plan.settings
    dtype = choose_dtype(settings.model, plan.on_gpu)
    compress = type(settings.compress)(gradients=settings.compress.gradients, activations=settings.compress.activations)
    model = settings.model.model_copy(update={"device": "meta", "dtype": dtype})
    return settings.model_copy(update={"model": model, "compress": compress})


class Step:
    """A Step holds the models of an RL run, and goes through the phases of `jobs.loop.train_step`."""

    def __init__(self, plan: DryRunPlan, family: Family, ranks: Ranks, device: MetaDevice) -> None:
        self._plan, self._ranks, self._device, settings = plan, ranks, device, plan.settings
        dtype = getattr(torch, choose_dtype(settings.model))
        kernels = stand_in_kernels(family.config, dtype, settings, plan.with_fla) if plan.on_gpu else Kernels()
        self.policy = Policy(plan.source, family, settings, kernels=kernels)
        self._trainer = self._make_trainer(self.policy)
        self._reference = Reference(self._trainer) if settings.objective.uses_reference else None
        is_ppo = settings.objective.advantage == "ppo"
        self._critic = self._make_trainer(ValueModel(self.policy, settings)) if is_ppo else None
        if self._reference and (copy := self._reference.copy) and settings.model.offload_reference:
            device.count_as_host(copy.device_tensors() if ranks.shards.size > 1 else ())

    def _make_trainer(self, policy: Policy) -> Trainer:
        trainer = Trainer(policy, self._ranks, self._plan.settings)
        trainer.hooks = CompressionHooks(trainer)
        return trainer

    def run(self, examples: list[Example]) -> int:
        """Take the step, and return the tokens in its largest micro-batch."""
        trainer, device, objective = self._trainer, self._device, self._plan.settings.corrected_objective
        device.begin(OPTIMIZER)
        for each in filter(None, (trainer, self._critic)):  # from its first step on, Adam holds its moments
            each.optimizer_step(0.0)
        if self._plan.settings.rollout.engine == "embedded":
            self._sample(examples[0].prompt)
        mini_batch = self._mini_batch(examples)
        batches = mini_batch.micro_batches
        device.begin(SCORING)
        if self._reference:
            with self._reference.active() as reference, trainer.hooks.scoring(reference.policy):
                (mini_batch,) = with_values([mini_batch], ref_logprobs=reference.compute_logprobs(batches))
        if self._critic:
            values = self._critic.compute_logprobs(batches)
            (mini_batch,) = with_values([mini_batch], old_values=values, returns=values)
            self._update(self._critic, mini_batch, partial(value_loss, clip=self._plan.settings.critic.clip))
        # A plug-in's loss may read values, which `meta` tensors do not have.
        self._update(trainer, mini_batch, whole_loss(POLICY_LOSSES.get(objective.loss, clipped), objective))
        return batches[-1].tree.length

    def _sample(self, prompt: Span) -> None:
        """Fill the embedded engine. Beside a sharded trainer it has a whole copy of the weights, until it returns.

        With `rollout.lag` it always has a copy of what trains, and all that it took stays taken during the update.
        """
        plan, policy, settings = self._plan, self.policy, self._plan.settings
        self._device.begin(ROLLOUT)
        before = self._device.peaks[ROLLOUT]
        if settings.rollout.lag and self._ranks.shards.size == 1:
            self._engine_memory = [weight.detach().clone() for weight in policy.trainable_weights().values()]
        if self._ranks.shards.size > 1:
            policy = Policy(
                plan.source, policy.family, settings, feature_cache=policy.feature_cache, kernels=policy.kernels
            )
        groups = math.ceil(settings.train.prompts_per_step / plan.launch.size)
        turn = math.ceil(plan.reply_tokens / settings.rollout.max_turns)
        rehearse_sampling(policy, settings.rollout, prompt, settings.rollout.samples, groups, turn)
        del policy
        gc.collect()  # a model's modules refer to each other
        if settings.rollout.lag:
            self._engine_memory = []
            self._engine_memory = [torch.empty(self._device.peaks[ROLLOUT] - before, dtype=torch.uint8, device="meta")]

    def _update(self, trainer: Trainer, mini_batch: MiniBatch, loss: Any) -> None:
        self._device.begin(UPDATE)
        trainer.forward_backward(mini_batch, loss)
        self._device.begin(OPTIMIZER)
        trainer.optimizer_step(0.0)

    def _mini_batch(self, examples: list[Example]) -> MiniBatch:
        """Return a tiny micro-batch, whose gradients stay in memory, and then the largest that packing makes."""
        settings, pack = self._plan.settings, self._trainer.pack
        options = LogprobOptions(settings.rollout.temperature, with_entropy=settings.objective.entropy_coef > 0)
        largest = max(pack(examples, options).micro_batches, key=lambda batch: batch.tree.length)
        return MiniBatch(
            (), (*pack(_group(self.policy.family, Span(None, (0, 0)), 1, 2), options).micro_batches, largest)
        )


def example_batch(plan: DryRunPlan, family: Family) -> list[Example]:
    """Return enough of a rank's examples to fill a micro-batch. Each prompt is all video, and a token shorter."""
    settings, prompt, reply = plan.settings, plan.prompt_tokens, plan.reply_tokens
    budget = settings.train.micro_batch_tokens * settings.parallel.sequence
    samples = min(settings.rollout.samples, 1 + max(budget, prompt) // reply)
    groups = min(math.ceil(settings.train.mini_batch / plan.launch.size), 1 + budget // (prompt + samples * reply))
    prompts = (family.blank_prompt(max(1, prompt - n), settings.data.video.max_pixels) for n in range(groups))
    return [example for span in prompts for example in _group(family, span, samples, reply)]


def _group(family: Family, prompt: Span, samples: int, reply_tokens: int) -> list[Example]:
    """Return a prompt's examples, whose replies all differ."""
    ids = sorted({*range(samples + len(family.placeholder_ids))} - {*family.placeholder_ids})[:samples]
    replies = [Completion(Span(prompt, (token,) * reply_tokens), (0.0,) * reply_tokens) for token in ids]
    return [Example((prompt, reply.span), (reply,), advantage=1.0) for reply in replies]
