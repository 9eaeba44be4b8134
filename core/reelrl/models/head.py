"""Turn hidden states into log-probs. The trainer does so in tiles, and so never holds a whole row of logits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from reelrl.batching.micro_batch import LogprobOptions
from reelrl.models.cpu import product

BLOCKED = -1e9  # finite, so that p * log p stays 0 instead of NaN
SCORE_METHOD = "score_tokens"  # of the output layer; FSDP2 gathers the layer's weight around it
CHUNK_VOCABULARY = 1 << 16  # a tile has as many logits as `train.logprob_chunk` tokens have in such a vocabulary
KEPT_TILES = 4  # a micro-batch with no more logits than this keeps them for the backward pass


class Head:
    """The Head applies a model's output layer, outside of the model's own forward pass."""

    def __init__(self, model: Any, blocked_ids: list[int], chunk: int, device: torch.device) -> None:
        config = model.config.get_text_config()
        self._layer, self._tile_size = model.get_output_embeddings(), chunk * CHUNK_VOCABULARY
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._blocked = torch.tensor([i for i in blocked_ids if i < config.vocab_size], dtype=torch.long, device=device)
        setattr(self._layer, SCORE_METHOD, MethodType(_score_tokens, self._layer))

    def logits(self, hidden: Tensor) -> Tensor:
        """Map [L, H] to float32 logits [L, V], as the model's own forward pass gives them."""
        logits = self._layer(hidden).float()
        if self._scale != 1:
            logits = logits * self._scale
        return (logits / self._softcap).tanh() * self._softcap if self._softcap else logits

    def distribution(self, logits: Tensor, temperature: float, block_placeholders: bool = True) -> Tensor:
        """Return log-probs [L, V] at this temperature."""
        logits = logits / temperature
        return (logits.index_fill_(-1, self._blocked, BLOCKED) if block_placeholders else logits).log_softmax(-1)

    def score(self, hidden: Tensor, labels: Tensor, options: LogprobOptions) -> Tensor:
        """Return each label's log-prob [L, 1], or with the entropy there [L, 2] if the loss needs it."""
        offsets = hidden.new_zeros(self._layer.out_features, dtype=torch.float32)
        if options.block_placeholders:
            offsets.index_fill_(0, self._blocked, BLOCKED)
        with_entropy = options.with_entropy and torch.is_grad_enabled()
        tiling = _Tiling(self._tile_size, self._scale, self._softcap, options.temperature, offsets, with_entropy)
        return getattr(self._layer, SCORE_METHOD)(hidden, labels, tiling)


@dataclass(frozen=True)
class _Tiling:
    """A _Tiling cuts the logits [L, V] into tiles of about `size` numbers, and computes one at a time."""

    size: int
    scale: float
    softcap: float | None
    temperature: float
    offsets: Tensor  # [V]: BLOCKED for the ids that are never sampled, and otherwise 0
    with_entropy: bool

    def tiles(self, tokens: int) -> Iterator[tuple[slice, list[slice]]]:
        """Yield each range of the vocabulary, with the ranges of tokens. Square tiles move the least memory."""
        vocabulary = len(self.offsets)
        height = max(1, min(tokens, max(math.isqrt(self.size), self.size // vocabulary)))
        rows = [slice(start, start + height) for start in range(0, tokens, height)]
        for start in range(0, vocabulary, width := self.size // height):
            yield slice(start, min(vocabulary, start + width)), rows

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: slice) -> Tensor:
        """Return the float32 logits of a range of ids, after the temperature."""
        logits = _product(hidden, weight[ids], None if bias is None else bias[ids]).float()
        if self.softcap:
            logits, factor = logits.mul_(self.scale / self.softcap).tanh_(), self.softcap / self.temperature
        else:
            factor = self.scale / self.temperature
        return torch.add(self.offsets[ids], logits, alpha=factor, out=logits)


def _exp_(exponents: Tensor) -> Tensor:
    """Exponentiate in place. A CPU's `exp` is 60 times slower where the result underflows, and `exp2` is not."""
    return exponents.mul_(math.log2(math.e)).exp2_() if exponents.is_cpu else exponents.exp_()


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (product if inputs.is_cpu else linear)(inputs, weight, bias)


def _score_tokens(layer: torch.nn.Linear, hidden: Tensor, labels: Tensor, tiling: _Tiling) -> Tensor:
    keeps = torch.is_grad_enabled() and len(hidden) * layer.out_features <= KEPT_TILES * tiling.size
    return _TiledScores.apply(hidden, layer.weight, layer.bias, labels, tiling, keeps)


def _columns(labels: Tensor, ids: slice) -> tuple[Tensor, Tensor]:
    """Return each label's column in a tile [rows, 1], and whether it lies in that tile at all."""
    columns = (labels[:, None] - ids.start).clamp(0, ids.stop - ids.start - 1)
    return columns, columns + ids.start == labels[:, None]


class _TiledScores(torch.autograd.Function):
    """This function gives log p(label) and the entropy H from logits z, which the backward pass computes again.

    With p = softmax(z):  d log p(label) / dz = onehot(label) - p,  and  dH / dz = -p (log p + H).
    Both gradients add up over the tiles in float32, and are rounded once.
    """

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, tiling: _Tiling, keeps: bool
    ) -> Tensor:
        # Over the ids so far: the label's logit, the largest logit m, Σ exp(z - m), and Σ exp(z - m) z.
        chosen, peak, total, weighted = hidden.new_zeros(4, len(hidden), 1, dtype=torch.float32)
        peak.fill_(-torch.inf)
        kept = []
        for ids, all_rows in tiling.tiles(len(hidden)):
            for rows in all_rows:
                logits = tiling.logits(hidden[rows], weight, bias, ids)
                columns, is_here = _columns(labels[rows], ids)
                chosen[rows] += logits.gather(1, columns) * is_here
                highest = torch.maximum(peak[rows], logits.amax(1, keepdim=True))
                shrink, exponentials = (peak[rows] - highest).exp_(), _exp_(logits - highest)
                peak[rows] = highest
                total[rows].mul_(shrink).add_(exponentials.sum(1, keepdim=True))
                if tiling.with_entropy:
                    weighted[rows].mul_(shrink).add_(exponentials.mul_(logits).sum(1, keepdim=True))
                kept += [logits] * keeps
        normalizer = peak + total.log()
        entropies = normalizer - weighted / total
        context.tiling = tiling
        context.save_for_backward(hidden, weight, bias, labels, normalizer, entropies, *kept)
        return torch.cat([chosen - normalizer, *[entropies] * tiling.with_entropy], dim=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, normalizer, entropies, *kept = context.saved_tensors
        tiling, (for_hidden, for_weight, for_bias, *_) = context.tiling, context.needs_input_grad
        gradient = gradient * (tiling.scale / tiling.temperature)
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32) if for_hidden else None
        of_weight = (torch.empty_like if len(hidden) else torch.zeros_like)(weight) if for_weight else None
        of_bias = torch.zeros_like(bias, dtype=torch.float32) if for_bias else None
        for ids, all_rows in tiling.tiles(len(hidden)):
            total = None
            for rows in all_rows:
                logits = kept.pop(0) if kept else tiling.logits(hidden[rows], weight, bias, ids)
                logprobs, factor = logits - normalizer[rows], -gradient[rows, :1]
                if tiling.with_entropy:
                    factor = (logprobs + entropies[rows]).mul_(-gradient[rows, 1:]).add_(factor)
                columns, is_here = _columns(labels[rows], ids)
                tile = _exp_(logprobs).mul_(factor).scatter_add_(1, columns, gradient[rows, :1] * is_here)
                if tiling.softcap:  # the slope of tanh; a blocked id has no gradient in any case
                    tile *= 1 - (logits * (tiling.temperature / tiling.softcap)).square_().clamp_(max=1)
                if of_bias is not None:
                    of_bias[ids] += tile.sum(0)
                tile = tile.to(weight.dtype)
                if of_hidden is not None:
                    of_hidden[rows] += _product(tile, weight[ids].T)
                if of_weight is not None and len(all_rows) == 1:
                    torch.mm(tile.T, hidden, out=of_weight[ids])
                elif of_weight is not None:
                    part = tile.T @ hidden[rows]
                    total = part.float() if total is None else total.add_(part)
            if of_weight is not None and total is not None:
                of_weight[ids] = total
        return of_hidden, of_weight, of_bias, None, None, None
