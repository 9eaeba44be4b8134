"""Continuous batching: decide which requests decode, which wait, and what stays in the KV cache.

Every decision follows from the requests and their order, and none from a clock or from the device's free memory.
"""

from collections import Counter, deque
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import accumulate
from statistics import fmean

import torch

from reelrl.config.schema import RolloutSettings
from reelrl.engines.base import SamplingParams
from reelrl.engines.decoding import Decoder, RowInput
from reelrl.engines.kv_cache import Extent, KVCache, first_tokens
from reelrl.engines.prefill import Prefix, prefill
from reelrl.engines.prefix_cache import PrefixCache
from reelrl.engines.sampler import SampledSequence, Sampler
from reelrl.engines.speculation import Drafter, DraftState
from reelrl.models.policy import Policy
from reelrl.types import Completion, Span

# Steps between reads from the device. On a CPU a read is free, and lets a finished sample leave the batch at once.
SYNC_INTERVAL = {"cpu": 1, "cuda": 16, "meta": 16}
RESERVE = 1024  # slots that a row takes at a time; most replies end long before `max_new_tokens`
PREFIXES_PER_ROW = 2  # that may be cached with recurrent states, each as large as a row's


@dataclass(frozen=True)
class ReplyRequest:
    """A ReplyRequest asks for one reply, and collects its tokens."""

    context: Span
    params: SamplingParams
    sequence: SampledSequence
    version: int = 0  # of the weights
    result: Future[Completion] = field(default_factory=Future)

    @property
    def span(self) -> Span:
        """Return the reply so far, or its context if it has no token yet."""
        return Span(self.context, tuple(self.sequence.tokens)) if self.sequence.tokens else self.context

    @property
    def remaining(self) -> int:
        """Return the most tokens that it may still sample."""
        return self.params.max_new_tokens - len(self.sequence.tokens)

    def resolve(self) -> None:
        """Hand the finished reply to its episode, unless that was cancelled."""
        sequence = self.sequence
        assert sequence.stop_reason
        if self.result.set_running_or_notify_cancel():
            entropy = fmean(sequence.entropies)
            self.result.set_result(
                Completion(self.span, tuple(sequence.logprobs), sequence.stop_reason, entropy, self.version)
            )


@dataclass
class _Row:
    request: ReplyRequest
    prompt: Span
    extents: list[Extent]  # all that it holds: its context's, and then its own
    length: int  # the tokens whose keys are in them
    drafting: DraftState | None = None

    @property
    def spare_slots(self) -> int:
        return sum(extent.length for extent in self.extents) - self.length

    def as_inputs(self, draft: Sequence[int]) -> list[RowInput]:
        """Return the decoder's row for the reply's last token, and one for each token of its draft."""
        request = self.request
        position = request.context.next_position + len(request.sequence.tokens) - 1
        last = position + request.remaining - 1
        return [
            RowInput(token, position + offset, last, first_tokens(self.extents, self.length + 1 + offset), offset > 0)
            for offset, token in enumerate([request.sequence.tokens[-1], *draft])
        ]


class BatchScheduler:
    """The BatchScheduler starts waiting requests in order, whenever there is a row and room in the cache for them.

    If the running replies outgrow the cache, the shortest is preempted: it waits again, and is later prefilled.
    """

    def __init__(self, policy: Policy, settings: RolloutSettings, counts: Counter[str] | None = None) -> None:
        """Prepare an empty batch. `counts` adds up the tokens that are drafted, and those that are accepted."""
        self._counts = Counter[str]() if counts is None else counts
        self._policy, self._settings, self._interval = policy, settings, SYNC_INTERVAL[policy.device.type]
        self._drafter = None
        if settings.speculate:  # each draft follows from the tokens of the step before
            self._drafter = Drafter(settings.speculate, policy.device, frozenset(policy.family.placeholder_ids))
            self._interval = 1
        self._waiting: deque[ReplyRequest] = deque()
        self._wanted = Counter[Span]()  # the spans in the waiting requests' contexts
        self._rows: list[_Row] = []
        self._episodes = 0
        self._allocate(0, 0)

    @property
    def requests(self) -> list[ReplyRequest]:
        """Return the requests that are running or waiting."""
        return [*(row.request for row in self._rows), *self._waiting]

    def add(self, requests: Iterable[ReplyRequest], episodes: int = 0) -> None:
        """Queue these requests. The cache is sized for them, or for this many like them."""
        self._episodes = episodes
        for request in requests:
            self._waiting.append(request)
            self._wanted.update(request.context.path)

    @torch.no_grad()
    def step(self) -> None:
        """Fill the batch, decode up to the next read from the device, and resolve the replies that have ended."""
        self._remove([index for index, row in enumerate(self._rows) if row.request.result.cancelled()])
        self._grow_rows()
        while hidden := self._admit():
            started = range(len(self._rows) - len(hidden), len(self._rows))
            sampler = self._sampler(self._rows[started.start :], 1)
            sampler.step(self._policy.head.logits(torch.cat(hidden)))
            sampler.sync()
            self._finish(started, use_saved_states=False)
        if self._rows:
            self._decode()

    @torch.no_grad()
    def step_at_fullest(self) -> None:
        """Hold as much memory as the waiting requests ever can, and meanwhile prefill one and decode one step."""
        self._fit_cache()
        policy, cache, decoder, request = self._policy, self.cache, self._decoder, self._waiting[0]
        has_turns, prompt = self._settings.max_turns > 1, request.context
        first = prefill(policy, cache, Prefix(), Span(None, (policy.stop_ids[0],)))  # which allocates the buffers
        cache.release(first.extents)
        decoder.set_states(0, first.states)
        reserve = self._reserve(request.remaining)
        rows = max(1, min(decoder.rows, (cache.size - cache.rounded(prompt.end)) // reserve))
        if has_turns and self._interval > 1:
            decoder.save_states(rows)
        count = min(PREFIXES_PER_ROW * decoder.rows, len(self._wanted) + has_turns * len(self._waiting))
        _cached = [state.new_empty(count, *state.shape[1:]) for pair in first.states.values() for state in pair]
        extents, room = self._prefixes.get(prompt).extents, cache.size - cache.rounded(prompt.end)
        length = max(1, min(request.remaining * self._settings.max_turns, room // rows))
        inputs = [
            RowInput(0, 0, 0, [*extents, *[Extent(start, length - 1)] * (length > 1), Extent(start + length - 1, 1)])
            for start in range(cache.size - rows * length, cache.size, length)
        ]
        decoder.decode(inputs, 1, Sampler(policy, [request.sequence] * rows, request.params, 1).step)

    def _allocate(self, tokens: int, rows: int) -> None:
        """Replace the cache and the decoder. Their tensors are made in the first pass, when the old ones are gone."""
        self.cache = KVCache(tokens, self._interval)
        self._prefixes = PrefixCache(self._policy, self.cache)
        # A capture turns deterministic kernels off in the whole process, and so also for an update that runs beside it.
        use_graphs = self._settings.cuda_graphs and not (self._settings.lag and self._settings.repeatable)
        self._decoder = Decoder(self._policy, self.cache, rows, use_graphs)

    def _fit_cache(self) -> None:
        """Allocate `rollout.batch_tokens`, but no more than the requests can use, and enough for any one of them."""
        waiting, settings, block = self._waiting, self._settings, self._interval
        count = max(self._episodes, len(waiting))
        # Each prefill, and each reply, starts a new block.
        lengths = [r.context.end + r.params.max_new_tokens + (len(r.context.path) + 2) * (block - 1) for r in waiting]
        prompts = Counter(request.context.path[0] for request in waiting)
        usable = (sum(lengths) - sum(prompt.end * (n - 1) for prompt, n in prompts.items())) * count // len(waiting)
        tokens = max(*lengths, settings.batch_tokens if settings.max_turns > 1 else min(settings.batch_tokens, usable))
        rows = min(settings.batch_rows, count)
        if tokens > self.cache.size or rows > self._decoder.rows:
            self._allocate(max(tokens, self.cache.size), max(rows, self._decoder.rows))

    def _reserve(self, steps: int) -> int:
        return self.cache.rounded(min(RESERVE, steps))

    def _make_room(self, slots: int, keep: Container[Span]) -> bool:
        """Evict prefixes that are not in `keep` until this many slots are free, and return whether they are."""
        while self.cache.free < slots:
            if not self._prefixes.evict_oldest(keep):
                return False
        return True

    def _in_use(self) -> set[Span]:
        return {*self._wanted, *(row.prompt for row in self._rows)}

    def _grow_rows(self) -> None:
        """Reserve more slots for the rows that have filled theirs. Prompts that are still wanted go last of all."""
        while row := next((row for row in self._rows if not row.spare_slots), None):
            slots, in_use = self._reserve(row.request.remaining), self._in_use()
            prompts = {span for span in in_use if not span.parent} if len(self._rows) > 1 else {row.prompt}
            if self._make_room(slots, in_use) or self._make_room(slots, prompts):
                row.extents += self.cache.allocate(slots)
                continue
            index = min(reversed(range(len(self._rows))), key=lambda i: len(self._rows[i].request.sequence.tokens))
            self._waiting.appendleft(request := self._rows[index].request)
            self._wanted.update(request.context.path)
            self._remove([index])

    def _admit(self) -> list[torch.Tensor]:
        """Start waiting requests while they fit, and return the hidden state that predicts each one's next token."""
        if not self._rows and self._waiting:
            self._fit_cache()
        hidden = []
        while self._waiting and len(self._rows) < self._decoder.rows:
            request = self._waiting[0]
            span, path = request.span, request.context.path
            if not request.result.cancelled():
                if not self._can_start(request, span):
                    break
                hidden.append(self._start(request, span))
            self._waiting.popleft()
            self._wanted -= Counter(path)
            self._prefixes.evict(later for later in span.path[1:] if later not in self._wanted)  # its row holds them
        return hidden

    def _can_start(self, request: ReplyRequest, span: Span) -> bool:
        prompt, cached = span.path[0], self._prefixes.longest(span)
        missing, reserve = self._prefixes.missing(span), self._reserve(request.remaining - 1)
        own = {prompt, cached or prompt}
        if not self._rows:
            has_room = any(self._make_room(missing + reserve, keep) for keep in (self._in_use() | own, own))
            assert has_room
            return True
        if replace(self._rows[0].request.params, max_new_tokens=request.params.max_new_tokens) != request.params:
            return False
        # A new prompt waits until its whole group fits, so that prompts do not crowd the replies out.
        return self._make_room(missing + reserve * (1 if cached else self._wanted[prompt]), self._in_use() | own)

    def _start(self, request: ReplyRequest, span: Span) -> torch.Tensor:
        prefix = self._prefixes.get(span)
        assert prefix.last_hidden is not None
        self.cache.hold(prefix.extents)
        self._decoder.set_states(len(self._rows), prefix.states)
        extents = prefix.extents + self.cache.allocate(self._reserve(request.remaining - 1))
        drafting = self._drafter.start(request.context, request.sequence.tokens) if self._drafter else None
        self._rows.append(_Row(request, span.path[0], extents, span.end, drafting))
        self._limit_prefixes()
        return prefix.last_hidden

    def _limit_prefixes(self) -> None:
        while self._decoder.states and len(self._prefixes) > PREFIXES_PER_ROW * self._decoder.rows:
            running = {row.prompt for row in self._rows}
            if not (self._prefixes.evict_oldest(self._in_use()) or self._prefixes.evict_oldest(running)):
                break

    def _sampler(self, rows: Sequence[_Row], steps: int, drafts: Sequence[Sequence[int]] = ()) -> Sampler:
        return Sampler(self._policy, [row.request.sequence for row in rows], rows[0].request.params, steps, drafts)

    def _drafts(self) -> list[list[int]]:
        """Return each row's draft, which has to fit its slots and its reply."""
        if not self._drafter:
            return [[] for _ in self._rows]
        self._drafter.keep_only(self._in_use())
        rooms = [min(row.spare_slots, row.request.remaining) - 1 for row in self._rows]
        return self._drafter.draft([row.drafting for row in self._rows if row.drafting], rooms)

    def _decode(self) -> None:
        """Decode one block for each row. A row that ends sooner goes on to the block's end, and that is dropped."""
        rows = self._rows
        steps = min(self._interval, max(row.request.remaining for row in rows))
        if must_go_back := steps > 1 and self._settings.max_turns > 1 and bool(self._decoder.states):
            self._decoder.save_states(len(rows))
        drafts = self._drafts()
        self._counts["drafted"] += sum(map(len, drafts))
        sampler, inputs = self._sampler(rows, steps, drafts), list(map(_Row.as_inputs, rows, drafts))
        self._decoder.decode([each for own in inputs for each in own], steps, sampler.step)
        sampler.sync()
        last_rows = []
        for row, first in zip(rows, accumulate(map(len, inputs), initial=0), strict=False):
            length = row.request.context.end + len(row.request.sequence.tokens) - 1
            last_rows.append(first + length - row.length - 1)
            self._counts["accepted"] += (length - row.length - 1) * (steps == 1)
            if not (must_go_back and row.request.sequence.stop_reason):
                row.length = length
        self._decoder.accept(last_rows)
        self._finish(range(len(rows)), must_go_back)

    def _finish(self, indices: Iterable[int], use_saved_states: bool) -> None:
        """Resolve those of these rows that have ended, and cache their replies for the next turn."""
        ended = [index for index in indices if self._rows[index].request.sequence.stop_reason]
        for index in ended:
            row = self._rows[index]
            if self._settings.max_turns > 1:
                states = self._decoder.get_states(index, use_saved_states)
                self._prefixes.store(row.request.span, Prefix(first_tokens(row.extents, row.length), states))
                self._limit_prefixes()
            row.request.resolve()
        self._remove(ended)

    def _remove(self, indices: list[int]) -> None:
        """Release these rows, which are in ascending order, and move the last ones into their places."""
        for index in reversed(indices):
            self.cache.release(self._rows[index].extents)
            last = self._rows.pop()
            if index < len(self._rows):
                self._rows[index] = last
                self._decoder.set_states(index, self._decoder.get_states(len(self._rows)))


def rehearse_sampling(
    policy: Policy, settings: RolloutSettings, prompt: Span, samples: int, groups: int, max_new_tokens: int
) -> None:
    """Reach the engine's peak of memory for this many groups like the prompt's, on the shared-prefix path.

    Nothing is read from the device, so this runs on meta tensors.
    """
    params = SamplingParams(
        max_new_tokens, settings.min_new_tokens, settings.temperature, settings.top_p, settings.top_k
    )
    prompts = [prompt, *(Span(None, (group,) * prompt.end) for group in range(1, groups))]
    scheduler = BatchScheduler(policy, settings)
    scheduler.add(ReplyRequest(p, params, SampledSequence(i, max_new_tokens)) for p in prompts for i in range(samples))
    scheduler.step_at_fullest()
