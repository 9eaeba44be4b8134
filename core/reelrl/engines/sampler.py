"""Choose tokens for a batch of samples. A sample's draws depend on its seed alone, not on its place in the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from reelrl.engines.base import SamplingParams
from reelrl.errors import Diverged
from reelrl.models.policy import Policy
from reelrl.types import StopReason

BLOCK = 256  # vocabulary entries in one block of `sample_inverse_cdf`
UNIFORMS_AHEAD = 64


@dataclass
class SampledSequence:
    """A SampledSequence is a reply that is still being decoded."""

    seed: int
    max_new_tokens: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    stop_reason: StopReason | None = None

    def __post_init__(self) -> None:
        self._generator, self._uniforms = np.random.default_rng(self.seed), list[float]()

    def uniforms(self, count: int) -> list[float]:
        """Return the numbers in (0, 1] that choose the next tokens. The seed's n-th number chooses the n-th token."""
        start = len(self.tokens)
        if start + count > len(self._uniforms):
            self._uniforms += (1 - self._generator.random(count + UNIFORMS_AHEAD)).tolist()
        return self._uniforms[start : start + count]


class Sampler:
    """The Sampler draws the tokens of some steps on the device, and then reads them all back at once.

    Until then a sample that has ended keeps its row, and what it draws is thrown away.
    """

    def __init__(
        self,
        policy: Policy,
        sequences: Sequence[SampledSequence],
        params: SamplingParams,
        steps: int,
        drafts: Sequence[Sequence[int]] = (),
    ) -> None:
        """Prepare for this many steps, with one row of logits for each sequence.

        With `drafts` there is one step, in which a sequence's row is followed by one for each of its draft tokens.
        """
        self._head, self._stop_ids, self._tokenizer = policy.head, policy.stop_ids, policy.family.tokenizer
        self._params, self._unread = params, list[Tensor]()
        self._sequences = list(zip(sequences, drafts or [()] * len(sequences), strict=True))
        rows = [(sequence, offset) for sequence, draft in self._sequences for offset in range(1 + len(draft))]
        uniforms = [sequence.uniforms(offset + steps)[offset:] for sequence, offset in rows]
        self._uniforms = policy.to_device(torch.tensor(uniforms, dtype=torch.float64))
        self._too_short = None
        if max(lacking := [params.min_new_tokens - len(sequence.tokens) - offset for sequence, offset in rows]) > 0:
            too_short = torch.arange(steps) < torch.tensor(lacking)[:, None]
            self._too_short, self._stop_index = policy.to_device((too_short, torch.tensor(policy.stop_ids)))

    def step(self, logits: Tensor) -> Tensor:
        """Return the next token of each row, from logits [rows, V]."""
        logprobs = self._head.distribution(logits, self._params.temperature or 1.0)
        probs = logprobs.softmax(-1)
        entropy = -torch.linalg.vecdot(probs, logprobs)
        tokens = self._choose(logprobs, probs, len(self._unread))
        chosen = logprobs.gather(-1, tokens[:, None])[:, 0]
        self._unread.append(torch.stack([tokens.double(), chosen.double(), entropy.double()], dim=1))
        return tokens

    def sync(self) -> None:
        """Add the new tokens to their sequences, and give those that have ended a stop reason."""
        rows = iter(torch.stack(self._unread, dim=1).tolist())
        for sequence, draft in self._sequences:
            draws = [draw for _ in range(1 + len(draft)) for draw in next(rows)]
            for (token, logprob, entropy), guess in zip_longest(draws, draft):
                self._append(sequence, int(token), logprob, entropy)
                if sequence.stop_reason or guess not in (None, token):  # later draws followed a token that did not come
                    break

    def _append(self, sequence: SampledSequence, token: int, logprob: float, token_entropy: float) -> None:
        if not math.isfinite(token_entropy):
            raise Diverged("the model's logits are not finite, so it has diverged; lower train.lr and start again")
        sequence.tokens.append(token)
        sequence.logprobs.append(logprob)
        sequence.entropies.append(token_entropy)
        text = self._params.stop_text
        if token in self._stop_ids or (text and text in self._tokenizer.decode(sequence.tokens[-len(text) :])):
            sequence.stop_reason = StopReason.END
        elif len(sequence.tokens) == sequence.max_new_tokens:
            sequence.stop_reason = StopReason.LENGTH

    def _choose(self, logprobs: Tensor, probs: Tensor, step: int) -> Tensor:
        params = self._params
        if self._too_short is not None:
            stops = logprobs[:, self._stop_index].masked_fill(self._too_short[:, step, None], -torch.inf)
            logprobs = logprobs.index_copy(-1, self._stop_index, stops)
            probs = logprobs.softmax(-1)
        if params.temperature == 0:
            return logprobs.argmax(-1)
        probs.nan_to_num_(1.0)  # a diverged model must give valid ids until `sync` reports it
        return sample_inverse_cdf(_truncate(probs, params.top_k, params.top_p), self._uniforms[:, step, None])


def sample_inverse_cdf(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Return, for each row of probs [B, V], the first token at which the CDF reaches that row's uniform [B, 1].

    The probs need not sum to 1. A uniform lies in (0, 1], so the token's probability is above 0. The block is found
    first, and then the token in it, which spares a cumulative sum of the whole vocabulary in float64.
    """
    blocks = pad(probs, (0, -probs.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    block, remainder = _invert_cdf(blocks.sum(-1), uniforms)
    token, _ = _invert_cdf(blocks[torch.arange(len(blocks), device=blocks.device), block], remainder)
    return block * BLOCK + token


def _invert_cdf(probs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index [B] that each uniform falls on, and how far into that index it falls [B, 1]."""
    sums = pad(probs.cumsum(-1, dtype=torch.float64), (1, 0))
    end = torch.searchsorted(sums, wanted := uniforms * sums[:, -1:])
    before, after = sums.gather(-1, end - 1), sums.gather(-1, end)
    return end[:, 0] - 1, (wanted - before) / (after - before)


def _truncate(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Apply top-k and then top-p, without normalising again."""
    if not top_k and top_p == 1:
        return probs
    ranked = probs.topk(min(top_k or probs.shape[-1], probs.shape[-1])).values
    cumulative = ranked.cumsum(-1, dtype=torch.float64)
    last = torch.searchsorted(cumulative, top_p * cumulative[:, -1:])
    return probs.masked_fill(probs < ranked.gather(-1, last), 0)
