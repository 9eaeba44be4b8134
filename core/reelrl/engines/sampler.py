"""Choose tokens for a batch of samples. A sample's draws depend on its seed alone, not on its place in the batch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from reelrl.engines.base import Sampling
from reelrl.errors import Diverged
from reelrl.models.head import Head, entropy
from reelrl.types import Episode, StopReason

BLOCK = 256  # tokens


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
            logprobs = logprobs.index_fill(-1, torch.tensor(self._stop_ids, device=logprobs.device), -torch.inf)
        if sampling.temperature == 0:
            return logprobs.argmax(-1)
        weights = _truncate(logprobs.softmax(-1), sampling.top_k, sampling.top_p)
        shares = [[1 - self._generators[row].random()] for row in self.unfinished]
        return reach(weights, weights.new_tensor(shares, dtype=torch.float64))


def reach(weights: Tensor, shares: Tensor) -> Tensor:
    """In each row of weights [N, V], the first token at which the running sum reaches its share [N, 1] of the total.

    A share lies in (0, 1], so that token's weight is above 0. The block is found first, and then the token in it,
    which spares a running sum of the whole vocabulary in float64.
    """
    blocks = pad(weights, (0, -weights.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    block, left = _first_to_reach(blocks.sum(-1), shares)
    token, _ = _first_to_reach(blocks[torch.arange(len(blocks), device=blocks.device), block], left)
    return block * BLOCK + token


def _first_to_reach(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Its index [N], and the share [N, 1] of its own weight that was needed."""
    sums = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    end = torch.searchsorted(sums, wanted := shares * sums[:, -1:])
    before, after = sums.gather(-1, end - 1), sums.gather(-1, end)
    return end[:, 0] - 1, (wanted - before) / (after - before)


def _truncate(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    if not top_k and top_p == 1:
        return weights
    ranked = weights.topk(min(top_k or weights.shape[-1], weights.shape[-1])).values
    cumulative = ranked.cumsum(-1, dtype=torch.float64)
    last = torch.searchsorted(cumulative, top_p * cumulative[:, -1:])
    return weights.masked_fill(weights < ranked.gather(-1, last), 0)
