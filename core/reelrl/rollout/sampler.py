"""Choose tokens for a batch of samples. A sample's draws depend on its seed alone, not on its place in the batch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from reelrl.errors import Diverged
from reelrl.policy.head import Head, entropy
from reelrl.rollout.engine import Sampling
from reelrl.types import Episode, StopReason


class Sampler:
    def __init__(
        self,
        head: Head,
        stop_ids: list[int],
        seeds: Sequence[int],
        sampling: Sampling,
        decode: Callable[[list[int]], str] = str,
        budgets: Sequence[int] = (),
    ) -> None:
        self.episodes = [Episode([], [], [], 0.0, StopReason.LENGTH) for _ in seeds]
        self.unfinished = list(range(len(seeds)))
        self._head, self._stop_ids, self._sampling = head, stop_ids, sampling
        self._generators = [np.random.default_rng(seed) for seed in seeds]
        self._length, self._decode = 0, decode
        self._budgets = budgets or [sampling.max_new_tokens] * len(seeds)

    def advance(self, logits: Tensor) -> Tensor:
        """Give each unfinished sample its next token, from logits [len(unfinished), V]. Returns those tokens."""
        logprobs = self._head.distribution(logits, self._sampling.temperature or 1.0)
        entropies = entropy(logprobs)
        if not entropies.isfinite().all():
            raise Diverged("the model's logits are not finite, so it has diverged; lower train.lr and start again")
        tokens = self._choose(logprobs)
        chosen = logprobs.gather(-1, tokens[:, None])[:, 0]
        self._length += 1
        going_on = []
        for row, token, logprob, spread in zip(
            self.unfinished, tokens.tolist(), chosen.tolist(), entropies.tolist(), strict=True
        ):
            episode = self.episodes[row]
            episode.ids.append(token)
            episode.mask.append(True)
            episode.logprobs.append(logprob)
            episode.entropy += (spread - episode.entropy) / self._length
            if token in self._stop_ids or self._wrote_stop_text(episode.ids):
                episode.stop_reason = StopReason.END
            elif self._length < self._budgets[row]:
                going_on.append(row)
        self.unfinished = going_on
        return tokens

    def _wrote_stop_text(self, ids: list[int]) -> bool:
        text = self._sampling.stop_text
        return text is not None and text in self._decode(ids[-len(text) :])

    def _choose(self, logprobs: Tensor) -> Tensor:
        sampling = self._sampling
        if self._length < sampling.min_new_tokens:
            stops = torch.tensor(self._stop_ids, device=logprobs.device)
            logprobs = logprobs.index_fill(-1, stops, -torch.inf).log_softmax(-1)
        if sampling.temperature == 0:
            return logprobs.argmax(-1)
        weights = _truncate(logprobs.exp(), sampling.top_k, sampling.top_p)
        cumulative = weights.cumsum(-1, dtype=torch.float64)
        # The draw lies in (0, total], so the first token to reach it has a weight above 0.
        draws = cumulative.new_tensor([[1 - self._generators[row].random()] for row in self.unfinished])
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]


def _truncate(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    if not top_k and top_p == 1:
        return weights
    ranked = weights.topk(min(top_k or weights.shape[-1], weights.shape[-1])).values
    cumulative = ranked.cumsum(-1, dtype=torch.float64)
    last = torch.searchsorted(cumulative, top_p * cumulative[:, -1:])
    return weights.masked_fill(weights < ranked.gather(-1, last), 0)
