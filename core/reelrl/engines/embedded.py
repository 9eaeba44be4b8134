"""The embedded engine samples in the training process, and batches the requests of concurrent episodes."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from statistics import fmean

import torch
from torch import Tensor
from transformers import GenerationConfig

from reelrl.batching.packing import split_by_tokens
from reelrl.config.schema import RolloutSettings
from reelrl.engines.base import SamplingParams, WeightUpdate
from reelrl.engines.decoding import Decoder
from reelrl.engines.prefix_cache import PrefixCache
from reelrl.engines.sampler import SampledSequence, Sampler
from reelrl.event_loop import EventLoop
from reelrl.models.policy import Policy
from reelrl.models.unshared import unshared_inputs
from reelrl.types import Completion, Span

# Tokens between reads from the device. On a CPU a read is free, and lets a finished sample leave the batch at once.
SYNC_INTERVAL = {"cpu": 1, "cuda": 16}


@dataclass(frozen=True)
class _Request:
    context: Span
    params: SamplingParams
    sequence: SampledSequence
    result: Future[Completion]


class EmbeddedEngine:
    """The EmbeddedEngine decodes all waiting requests together, and hands each reply back as soon as it ends.

    Which requests share a batch changes the rounding. So with `rollout.repeatable`, the next batch starts only when
    every episode is waiting for the engine, and no timing of a tool or a reward can change a result.
    """

    def __init__(self, policy: Policy, settings: RolloutSettings, loop: EventLoop, owns_weights: bool = False) -> None:
        """Sample from `policy`: the trainer's own, or with `owns_weights` a copy that `load_weights` fills."""
        self._policy, self._settings, self._loop, self._owns_weights = policy, settings, loop, owns_weights
        self._prefixes = PrefixCache(policy, settings.batch_tokens if settings.max_turns > 1 else 0)
        self._version = self._episodes = 0
        self._waiting: list[_Request] = []
        self._decoding: asyncio.Task[None] | None = None
        self.sleep()

    def load_weights(self, update: WeightUpdate) -> None:
        self._version = update.version
        self._prefixes.clear()
        for name, weight in update.parameters() if self._owns_weights else ():
            self._policy.model.get_parameter(name).data = weight.to(self._policy.dtype, copy=True)

    def sleep(self) -> None:
        self._prefixes.clear()
        for weight in self._policy.parameters() if self._owns_weights else ():
            weight.data = weight.new_empty(0)

    async def generate(self, context: Span, params: SamplingParams, seed: int) -> Completion:
        request = _Request(context, params, SampledSequence(seed, params.max_new_tokens), Future())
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
        requests, self._waiting = self._waiting, []
        try:
            await self._loop.compute(partial(self._decode, requests))
        except Exception as error:
            for request in (request for request in requests if not request.result.done()):
                request.result.set_exception(error)
        self._decoding = None
        self._schedule()

    @torch.no_grad()
    def _decode(self, requests: list[_Request]) -> None:
        policy, contexts = self._policy, {request.context for request in requests}
        for planned in self._batches(requests):
            if not (batch := [request for request in planned if request.result.set_running_or_notify_cancel()]):
                continue  # its episodes were cancelled
            interval = SYNC_INTERVAL[policy.device.type] if policy.shared_prefix else 1
            sequences, params, tokenizer = [r.sequence for r in batch], batch[0].params, policy.family.tokenizer
            sampler = Sampler(
                policy.head, policy.stop_ids, sequences, params, tokenizer.decode, policy.device, interval
            )
            if policy.shared_prefix:
                self._decode_shared(batch, sampler, contexts)
            else:
                self._decode_unshared(batch, sampler)

    def _batches(self, requests: list[_Request]) -> Iterator[list[_Request]]:
        """Batch the requests in an order that does not depend on their arrival.

        The samples of one context stay together, unless they alone exceed `rollout.batch_tokens`. In a batch, the
        contexts that start with one prompt are neighbours, so that it is prefilled once even if it is not cached.
        """
        budget = self._settings.batch_tokens
        by_params: dict[SamplingParams, dict[Span, list[_Request]]] = {}
        for request in sorted(requests, key=lambda r: (r.context.path[0].key, r.context.key, r.sequence.seed)):
            by_context = by_params.setdefault(replace(request.params, max_new_tokens=0), {})
            by_context.setdefault(request.context, []).append(request)
        for groups in (list(by_context.values()) for by_context in by_params.values()):
            lengths = [group[0].context.end + group[0].params.max_new_tokens for group in groups]
            size = max(map(len, groups))
            for indices in split_by_tokens(lengths, budget // size if self._policy.shared_prefix else 0):
                rows = max(1, budget // lengths[indices[0]])
                for start in range(0, max(len(groups[index]) for index in indices), rows):
                    yield [request for index in sorted(indices) for request in groups[index][start : start + rows]]

    def _decode_shared(self, batch: list[_Request], sampler: Sampler, in_use: set[Span]) -> None:
        """Run each context once, then decode all samples together, and drop them as they end."""
        copies = {context: len(list(same)) for context, same in groupby(request.context for request in batch)}
        decoder = Decoder(self._policy, [self._prefixes.get(c, in_use) for c in copies], list(copies.values()))
        while True:
            tokens = sampler.step(decoder.logits)
            if sampler.needs_sync and len(rows := sampler.sync()) < len(tokens):
                self._resolve_finished(batch)
                if not rows:
                    return
                tokens = tokens[decoder.keep(rows)]
            decoder.advance(tokens)

    def _decode_unshared(self, batch: list[_Request], sampler: Sampler) -> None:
        """Let transformers' `generate`, which supports every model, decode one context with our sampler."""
        policy, context, running = self._policy, batch[0].context, list(range(len(batch)))

        def pick(ids: Tensor, logits: Tensor) -> Tensor:
            tokens, unfinished = sampler.step(logits[running]), sampler.sync()
            running[:] = [running[row] for row in unfinished]
            chosen = tokens.new_full((len(batch),), policy.stop_ids[0])  # however a sample ended, `generate` must know
            chosen[running] = tokens[unfinished]
            self._resolve_finished(batch)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

        ids = torch.tensor([context.all_tokens] * len(batch), device=policy.device)
        # The model's own defaults, such as a repetition penalty, would change the logits before `pick` saw them.
        original = policy.model.generation_config
        policy.model.generation_config = GenerationConfig(
            max_new_tokens=max(request.params.max_new_tokens for request in batch),
            eos_token_id=policy.stop_ids,
            pad_token_id=policy.stop_ids[0],
            use_cache=True,
        )
        try:
            policy.model.generate(**unshared_inputs(policy, context.path, ids), logits_processor=[pick])
        finally:
            policy.model.generation_config = original

    def _resolve_finished(self, batch: list[_Request]) -> None:
        for request in batch:
            if (sequence := request.sequence).stop_reason and not request.result.done():
                span, entropy = Span(request.context, tuple(sequence.tokens)), fmean(sequence.entropies)
                request.result.set_result(
                    Completion(span, tuple(sequence.logprobs), sequence.stop_reason, entropy, self._version)
                )
