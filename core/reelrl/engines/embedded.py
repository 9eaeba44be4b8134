"""Sample in the training process, from the weights that are being trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig

from reelrl.engines.base import Request, Sampling
from reelrl.engines.sampler import Sampler
from reelrl.models import history
from reelrl.models.cache import Prefix
from reelrl.models.decoding import Decoder
from reelrl.models.model import Policy
from reelrl.models.scoring import split_by_tokens
from reelrl.types import Episode, Prompt

_T = TypeVar("_T")


class EmbeddedEngine:
    def __init__(self, policy: Policy, batch_tokens: int) -> None:
        self._policy = policy
        self._batch_tokens = batch_tokens
        self._kept: dict[int, tuple[Prompt, Prefix]] | None = None  # by the prompt's identity
        self._reached: dict[int, tuple[Episode, Prefix]] = {}  # where each episode's last turn began, by its identity

    @contextmanager
    def keeping_prompts(self) -> Iterator[None]:
        self._kept = {}
        try:
            yield
        finally:
            self._kept, self._reached = None, {}

    def run(self, work: Callable[[], _T]) -> _T:
        return work()

    def report(self, measured: dict[str, float]) -> dict[str, float]:
        return measured

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Episode]]:
        sample = self._sample_shared if self._policy.shared_prefix else self._sample_whole
        going_on = {id(request.history) for request in requests}
        self._reached = {key: found for key, found in self._reached.items() if key in going_on}
        episodes: list[list[Episode]] = [[] for _ in requests]
        for batch in self._batches(requests, sampling):
            parts = list(batch.values())
            seeds = [seed for part in parts for seed in part.seeds]
            budgets = [part.budget or sampling.max_new_tokens for part in parts for _ in part.seeds]
            sampler = Sampler(
                self._policy.head, self._policy.stop_ids, seeds, sampling, self._policy.family.tokenizer.decode, budgets
            )
            sample(parts, sampler, sampling)
            sampled = iter(sampler.episodes)
            for index, part in batch.items():
                episodes[index] += islice(sampled, len(part.seeds))
        return episodes

    def _batches(self, requests: Sequence[Request], sampling: Sampling) -> list[dict[int, Request]]:
        """Parts of requests, by index. A group is split, and its prompt run again, only if it can't fit whole."""
        lengths = [len(request) + (request.budget or sampling.max_new_tokens) for request in requests]
        size = max((len(request.seeds) for request in requests), default=1)
        budget = self._batch_tokens // size if self._policy.shared_prefix else 0
        batches = []
        for indices in split_by_tokens(lengths, 0, budget):
            rows = max(1, self._batch_tokens // lengths[indices[0]])
            for start in range(0, max(len(requests[i].seeds) for i in indices), rows):
                batches.append(
                    {i: replace(requests[i], seeds=requests[i].seeds[start : start + rows]) for i in indices}
                )
        return batches

    def _prefixes(self, requests: list[Request]) -> list[Prefix]:
        """Up to `batch_tokens` of prompts are kept for later turns. The others run once in each batch."""
        known, prefixes = dict(self._kept or {}), []
        for request in requests:
            if (key := id(request.prompt)) not in known:
                known[key] = request.prompt, self._policy.kept.run(request.prompt, self._policy.prefill)
                if self._kept is not None and sum(len(prompt) for prompt, _ in known.values()) <= self._batch_tokens:
                    self._kept[key] = known[key]
            prefix = known[key][1]
            prefixes.append(self._extended(prefix, request.history) if request.history else prefix)
        return prefixes

    def _extended(self, prompt: Prefix, episode: Episode) -> Prefix:
        """Up to `batch_tokens` of episodes are kept too, so that their earlier turns don't run again."""
        _, earlier = self._reached.pop(id(episode), (episode, prompt))
        prefix = history.extend(self._policy, earlier, episode.after(earlier.length - prompt.length))
        held = prefix.length + sum(other.length for _, other in self._reached.values())
        if self._kept is not None and held <= self._batch_tokens:
            self._reached[id(episode)] = episode, prefix
        return prefix

    def _sample_shared(self, requests: list[Request], sampler: Sampler, sampling: Sampling) -> None:
        """Run each prompt once, then decode all groups together, dropping samples as they end."""
        decoder = Decoder(self._policy, self._prefixes(requests), [len(request.seeds) for request in requests])
        while True:
            rows = sampler.unfinished
            tokens = sampler.advance(decoder.logits)
            if not sampler.unfinished:
                return
            if len(sampler.unfinished) < len(rows):
                decoder.keep(kept := torch.searchsorted(tokens.new_tensor(rows), tokens.new_tensor(sampler.unfinished)))
                tokens = tokens[kept]
            decoder.advance(tokens)

    def _sample_whole(self, requests: list[Request], sampler: Sampler, sampling: Sampling) -> None:
        """Let transformers' `generate`, which knows every model, run one group, while our sampler picks the tokens."""
        (request,), policy = requests, self._policy

        def pick(ids: Tensor, logits: Tensor) -> Tensor:
            rows, forced = sampler.unfinished, torch.full_like(logits, -torch.inf)
            forced[rows, sampler.advance(logits[rows])] = 0
            forced[sorted(set(rows) - set(sampler.unfinished))] = -torch.inf  # however they ended, `generate` must know
            forced[forced.isinf().all(-1), policy.stop_ids[0]] = 0
            return forced

        if request.history:
            ids, shown = history.padded(policy, [request.history] * len(request.seeds))[0], request.history.shown
        else:
            ids, shown = torch.zeros(len(request.seeds), 0, dtype=torch.long, device=policy.device), []
        # The model's own defaults, such as a repetition penalty, would change the logits before `pick` saw them.
        original = policy.model.generation_config
        policy.model.generation_config = GenerationConfig(
            max_new_tokens=request.budget or sampling.max_new_tokens,
            eos_token_id=policy.stop_ids,
            pad_token_id=policy.stop_ids[0],
            use_cache=True,
        )
        try:
            policy.model.generate(**history.whole_inputs(policy, request.prompt, ids, shown), logits_processor=[pick])
        finally:
            policy.model.generation_config = original
