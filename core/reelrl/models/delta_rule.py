"""The parts of a gated delta net in plain PyTorch, with time and memory that are linear in the length.

For each token, the gated delta rule (https://arxiv.org/abs/2412.06464) updates a head's state S [K, V] and reads it:

    S = exp(decay) S;    S = S + beta k (v - Sᵀk)ᵀ;    output = Sᵀq / sqrt(K)

T counts tokens, N sequences, H key heads and HV value heads. K and V are the sizes of those heads.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

CHUNK = 64  # tokens whose updates are solved for together
WORKING_ELEMENTS = 1 << 23  # a larger input goes in pieces, which the backward pass recomputes


class PackedSequences:
    """PackedSequences describes sequences that lie end to end. Its indices are built once, for all layers."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = list(lengths), device
        self.cu_seqlens_cpu = torch.tensor([0, *accumulate(lengths)])

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """Return where each sequence starts, and where the last one ends."""
        return self.cu_seqlens_cpu.to(self.device, non_blocking=True)

    @cached_property
    def chunk_indices(self) -> Tensor:
        """Return [chunks, 2]: each chunk's sequence, and its number in that sequence."""
        pairs = [(row, chunk) for row, length in enumerate(self.lengths) for chunk in range(-(-length // CHUNK))]
        return torch.tensor(pairs).to(self.device, non_blocking=True)

    @cached_property
    def padded(self) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Lay out neighbours of similar length as rows of whole chunks, of which at most half are padding.

        Return each batch's token indices [rows, length] with a mask of the real ones, and each token's place in all.
        """
        starts, batches, masks = self.cu_seqlens_cpu.tolist(), [], []
        for _, group in groupby(enumerate(self.lengths), lambda pair: ((pair[1] - 1) // CHUNK).bit_length()):
            first, lengths = torch.tensor([(starts[row], length) for row, length in group]).T[..., None]
            places = torch.arange(-(-int(lengths.max()) // CHUNK) * CHUNK)
            masks.append(places < lengths)
            index = first + places.minimum(lengths - 1)
            batches.append((index.to(self.device, non_blocking=True), masks[-1].to(self.device, non_blocking=True)))
        real = torch.cat([mask.flatten() for mask in masks]).nonzero()[:, 0]
        return batches, real.to(self.device, non_blocking=True)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None, rows: PackedSequences
) -> tuple[Tensor, Tensor]:
    """Return the outputs [T, HV, V] and each sequence's final state [N, HV, K, V], which is float32.

    Queries and keys are [T, H, K], and are normalised here. Values are [T, HV, V], the log-decay and beta [T, HV].
    """
    batches, real = rows.padded
    if state is None:
        state = decay.new_zeros(len(rows.lengths), value.shape[1], key.shape[2], value.shape[2])
    tokens, outputs, finals = segment_tokens(key, value), [], []
    is_long = sum(index.numel() for index, _ in batches) > tokens
    most_rows = tokens // CHUNK
    batches = [
        part for index, mask in batches for part in zip(index.split(most_rows), mask.split(most_rows), strict=True)
    ]
    for (index, is_real), current in zip(batches, state.split([len(index) for index, _ in batches]), strict=True):
        inputs = [
            x.index_select(0, index.flatten()).unflatten(0, index.shape) for x in (query, key, value, decay, beta)
        ]
        inputs[3:] = [gate * is_real[..., None] for gate in inputs[3:]]  # so padding leaves the state as it is
        length, parts = most_rows // len(index) * CHUNK, []
        for segment in zip(*(x.split(length, dim=1) for x in inputs), strict=True):
            output, current = _run(_segment, *segment, current, recompute=is_long)
            parts.append(output)
        outputs.append(concatenate(parts, dim=1).flatten(0, 1))
        finals.append(current)
    return concatenate(outputs).index_select(0, real), concatenate(finals)


def segment_tokens(key: Tensor, value: Tensor) -> int:
    """Return how many tokens the delta rule works on at once."""
    return max(1, WORKING_ELEMENTS // (value.shape[1] * (key.shape[2] + value.shape[2] + CHUNK)) // CHUNK) * CHUNK


def _segment(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Run rows [N, length, heads, ...] of whole chunks from their states. Only the states pass from chunk to chunk."""
    dtype, rows, heads = value.dtype, len(value), value.shape[2]

    def by_chunk(x: Tensor) -> Tensor:  # to [chunks, N * HV, CHUNK, size]
        x = x.float().unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)
        return x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1, -1).flatten(1, 3).contiguous()

    query, key = by_chunk(_normalised(query) * query.shape[-1] ** -0.5), by_chunk(_normalised(key))
    value, beta, total = by_chunk(value), by_chunk(beta[..., None]), by_chunk(decay[..., None]).cumsum(2)
    future = total.new_full((CHUNK, CHUNK), -torch.inf).triu_(1)
    between = (total - total.mT + future).exp()  # the decay from token j to token i of a chunk
    since_start, until_end = total.exp(), (total[:, :, -1:] - total).exp()
    # What a token writes depends on the earlier writes of its chunk, which makes a triangular system.
    weighted = key * beta
    targets = torch.cat([value * beta, weighted * since_start], dim=-1)
    solved = torch.linalg.solve_triangular(weighted @ key.mT * between, targets, upper=False, unitriangular=True)
    fresh, readers = solved.split([value.shape[-1], key.shape[-1]], dim=-1)

    state, starts, writes = state.flatten(0, 1), [], []
    for new, reader, writer, kept in zip(fresh, readers, (key * until_end).mT, since_start[:, :, -1:], strict=True):
        starts.append(state)
        writes.append(new.baddbmm(reader, state, alpha=-1))
        state = (state * kept).baddbmm(writer, writes[-1])
    output = (query * since_start) @ torch.stack(starts) + (query @ key.mT * between) @ torch.stack(writes)
    output = output.unflatten(1, (rows, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return output.to(dtype), state.unflatten(0, (rows, heads))


def _normalised(vectors: Tensor) -> Tensor:
    vectors = vectors.float()
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def causal_convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Convolve each channel of inputs [T, C] with its own weights [C, W], over the last W tokens, and activate it."""

    def run(inputs: Tensor) -> Tensor:
        outputs = conv1d(inputs.T[None], weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
        return ACT2FN[activation](outputs[0, :, : len(inputs)].T.contiguous())

    return _run(run, inputs, recompute=inputs.numel() > WORKING_ELEMENTS)


def gated_norm(norm: nn.Module, inputs: Tensor, gate: Tensor) -> Tensor:
    """Apply the layer's gated RMS norm to rows [R, V], in pieces, because it keeps five float32 copies of its input."""
    rows = 8 * WORKING_ELEMENTS // inputs.shape[1]
    if len(inputs) <= rows:
        return norm(inputs, gate)
    pieces = zip(inputs.split(rows), gate.split(rows), strict=True)
    return torch.cat([_run(norm, *piece, recompute=True) for piece in pieces])


def concatenate(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors, or return the only one without a copy."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _run(function: Callable[..., Any], *inputs: Tensor, recompute: bool) -> Any:
    if recompute and torch.is_grad_enabled():
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return function(*inputs)
