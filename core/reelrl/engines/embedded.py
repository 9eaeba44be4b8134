"""The embedded engine samples in the training process, and batches the requests of concurrent episodes."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig

from reelrl.config.schema import RolloutSettings
from reelrl.engines.base import SamplingParams, WeightUpdate
from reelrl.engines.packed_weights import PackedWeights
from reelrl.engines.sampler import SampledSequence, Sampler
from reelrl.engines.scheduler import BatchScheduler, ReplyRequest
from reelrl.event_loop import EventLoop
from reelrl.models.policy import Policy
from reelrl.models.unshared import unshared_inputs
from reelrl.types import Completion, Span

PACKING_PAYS_FROM = 24  # new tokens; to pack the weights takes as long as it saves in about this many steps
# cuDNN's attention would make a new plan for each length of the keys, and so for each token.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class EmbeddedEngine:
    """The EmbeddedEngine decodes the waiting requests together, and hands each reply back as soon as it ends.

    Which requests share a step changes the rounding. So with `rollout.repeatable`, the engine takes new requests only
    when every episode is waiting for it, and no timing of a tool or a reward can change a result.
    """

    def __init__(self, policy: Policy, settings: RolloutSettings, loop: EventLoop, owns_weights: bool = False) -> None:
        """Sample from `policy`: the trainer's own, or with `owns_weights` a copy that `load_weights` fills.

        `sleep` frees that copy, unless there is a `rollout.lag`, under which the engine samples beside the update.
        """
        self._policy, self._settings, self._loop, self._owns_weights = policy, settings, loop, owns_weights
        self._version = self._episodes = 0
        self.draft_counts = Counter[str]()  # of tokens that were `drafted` and `accepted`, until the caller clears it
        self._waiting: list[ReplyRequest] = []
        self._decoding: asyncio.Task[None] | None = None
        self.sleep()

    def load_weights(self, update: WeightUpdate) -> None:
        self._version = update.version
        self._reset()
        for name, weight in update.parameters() if self._owns_weights else ():
            own = self._policy.model.get_parameter(name)
            own.data = weight.to(own.device, self._policy.dtype, copy=own.requires_grad)  # frozen ones can be shared

    def trained_weights(self) -> dict[str, Tensor]:
        """Return those of the engine's weights that training changes."""
        return {name: weight.detach() for name, weight in self._policy.trainable_weights().items()}

    def sleep(self) -> None:
        self._reset()
        for weight in self._policy.parameters() if self._owns_weights and not self._settings.lag else ():
            weight.data = weight.new_empty(0)

    def _reset(self) -> None:
        """Free all that was made from the weights: the caches, the CUDA graphs and the packed copies."""
        self._scheduler: BatchScheduler | None = None
        self._packed = PackedWeights()

    async def generate(self, context: Span, params: SamplingParams, seed: int) -> Completion:
        request = ReplyRequest(context, params, SampledSequence(seed, params.max_new_tokens), self._version)
        self._waiting.append(request)
        self._schedule()
        return await asyncio.wrap_future(request.result)

    def count_episodes(self, change: int) -> None:
        self._episodes += change
        self._schedule()

    def _schedule(self) -> None:
        is_ready = len(self._waiting) >= self._episodes or not self._settings.repeatable
        if self._waiting and is_ready and not self._decoding:
            self._decoding = asyncio.create_task(self._decode_waiting())

    async def _decode_waiting(self) -> None:
        has_work = True
        while has_work:
            requests, self._waiting = self._waiting, []
            requests.sort(key=lambda r: (r.context.path[0].key, r.context.key, r.sequence.seed))
            has_work = await self._loop.compute(partial(self._decode, requests, self._episodes))
        self._decoding = None
        self._schedule()

    def _decode(self, requests: list[ReplyRequest], episodes: int) -> bool:
        """Take these requests and decode, and return whether any is unfinished. An error goes to all of those."""
        try:
            with torch.no_grad(), sdpa_kernel(WITHOUT_CUDNN):
                if self._policy.shared_prefix:
                    return self._decode_shared(requests, episodes)
                for batch in self._unshared_batches(requests):
                    self._decode_unshared(batch)
        except Exception as error:
            failed = [*requests, *(self._scheduler.requests if self._scheduler else ())]
            self._reset()
            for request in failed:
                if not request.result.done() and request.result.set_running_or_notify_cancel():
                    request.result.set_exception(error)
        return False

    def _decode_shared(self, requests: list[ReplyRequest], episodes: int) -> bool:
        """Decode to the end if the run has to repeat, and else only one interval, so that new requests can join."""
        policy = self._policy
        scheduler = self._scheduler = self._scheduler or BatchScheduler(policy, self._settings, self.draft_counts)
        scheduler.add(requests, episodes)
        if policy.device.type == "cpu" and any(r.params.max_new_tokens >= PACKING_PAYS_FROM for r in requests):
            self._packed.pack(policy.model)
        with self._packed.in_use():
            scheduler.step()
            while self._settings.repeatable and scheduler.requests:
                self._loop.raise_if_interrupted()
                scheduler.step()
        return bool(scheduler.requests)

    def _unshared_batches(self, requests: list[ReplyRequest]) -> Iterator[list[ReplyRequest]]:
        """Batch the samples of each context, with a copy of that context for each within `rollout.batch_tokens`."""
        groups: dict[tuple[Span, SamplingParams], list[ReplyRequest]] = {}
        for request in requests:
            groups.setdefault((request.context, request.params), []).append(request)
        for (context, params), group in groups.items():
            fitting = self._settings.batch_tokens // (context.end + params.max_new_tokens)
            rows = max(1, min(fitting, self._settings.batch_rows))
            for start in range(0, len(group), rows):
                if batch := [request for request in group[start : start + rows] if not request.result.cancelled()]:
                    yield batch

    def _decode_unshared(self, batch: list[ReplyRequest]) -> None:
        """Let transformers' `generate`, which supports every model, decode one context with our sampler."""
        policy, context, running = self._policy, batch[0].context, list(range(len(batch)))

        def pick(ids: Tensor, logits: Tensor) -> Tensor:
            self._loop.raise_if_interrupted()
            requests = [batch[row] for row in running]
            sampler = Sampler(policy, [request.sequence for request in requests], batch[0].params, steps=1)
            tokens = sampler.step(logits[running])
            sampler.sync()
            unfinished = [row for row, request in enumerate(requests) if not request.sequence.stop_reason]
            running[:] = [running[row] for row in unfinished]
            chosen = tokens.new_full((len(batch),), policy.stop_ids[0])  # however a sample ended, `generate` must know
            chosen[running] = tokens[unfinished]
            for request in (request for request in requests if request.sequence.stop_reason):
                request.resolve()
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

        ids = torch.tensor([context.all_tokens] * len(batch), device=policy.device)
        # The model's own defaults, such as a repetition penalty, would change the logits before `pick` saw them.
        original = policy.model.generation_config
        policy.model.generation_config = GenerationConfig(
            max_new_tokens=batch[0].params.max_new_tokens,
            eos_token_id=policy.stop_ids,
            pad_token_id=policy.stop_ids[0],
            use_cache=True,
        )
        try:
            policy.model.generate(**unshared_inputs(policy, context.path, ids), logits_processor=[pick])
        finally:
            policy.model.generation_config = original
