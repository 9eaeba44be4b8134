"""Qwen3.5's gated delta net over a token tree.

No mask can keep the branches of a recurrent layer apart, so the layer's forward pass is replaced. The projections run
once on the flat tokens. The convolution reads each token's predecessors along its own path. The delta rule runs once
for each depth of the tree, and starts each branch from its parent's final state.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from reelrl.batching.tree import TokenTree
from reelrl.distributed.sequence import SequenceSplit
from reelrl.models.delta_rule import CHUNK, PackedSequences, concatenate
from reelrl.models.kernels import Kernels

BATCH_TOKENS = 32768  # in one call of the kernels, whose temporaries are several times as large as their inputs

# The convolution's last inputs [rows, C, W] and the delta rule's state [rows, HV, K, V], by the layer's index.
RecurrentStates = dict[int, tuple[Tensor, Tensor]]


@dataclass(eq=False)
class _Chain:
    """A _Chain is a run of at most BATCH_TOKENS tokens, in which the tree does not branch."""

    start: int
    end: int
    parent: "_Chain | None"
    depth: int

    def with_history(self, count: int) -> Tensor:
        """Return the token indices, after those of the `count` tokens before them on the path, or -1 for none."""
        history: list[int] = []
        ancestor = self.parent
        while ancestor and len(history) < count:
            history = [*range(max(ancestor.start, ancestor.end - count + len(history)), ancestor.end), *history]
            ancestor = ancestor.parent
        before = torch.tensor([-1] * (count - len(history)) + history, dtype=torch.long)
        return torch.cat([before, torch.arange(self.start, self.end)])


class TreeRecurrence:
    """TreeRecurrence holds the indices with which all recurrent layers of one forward pass follow the tree."""

    def __init__(
        self,
        tree: TokenTree,
        kernel_size: int,
        device: torch.device,
        kernels: Kernels,
        split: SequenceSplit | None = None,
    ) -> None:
        self.split = split
        self.kernels, self._batches, history = kernels, list(_batches(_chains(tree))), kernel_size - 1
        chains = [chain for batch in self._batches for chain in batch]
        order = torch.cat([torch.arange(chain.start, chain.end) for chain in chains])
        read = torch.cat([chain.with_history(history) for chain in chains])
        self._order, self._flat_order, self._conv_inputs, self._conv_zeros = (
            index.to(device, non_blocking=True)
            for index in (order, order.argsort(), read.clamp(min=0), (read < 0).nonzero()[:, 0])
        )
        self._rows = [PackedSequences([chain.end - chain.start for chain in batch], device) for batch in self._batches]
        self._sizes = [sum(rows.lengths) for rows in self._rows]
        self._conv_sizes = [sum(rows.lengths) + history * len(rows.lengths) for rows in self._rows]
        self._conv_outputs = []  # the places of each batch's own tokens among those that its convolution reads
        for rows in self._rows:
            number = torch.repeat_interleave(torch.tensor(rows.lengths))
            places = torch.arange(len(number)) + history * (number + 1)
            self._conv_outputs.append(places.to(device, non_blocking=True))

    def run(
        self, layer: Any, mixed: Tensor, decay: Tensor, beta: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Convolve the queries, keys and values `mixed` [T, C], and return the delta rule's outputs [T, heads, V].

        The log-decay and beta are [T, heads], and the convolution's weights [C, W]. They may be some of the heads only.
        """
        mixed = mixed.index_select(0, self._conv_inputs).index_fill_(0, self._conv_zeros, 0)
        gates = (gate.index_select(0, self._order).split(self._sizes) for gate in (decay, beta))
        outputs, states = [], dict[_Chain | None, Tensor]()
        for chains, rows, own, inputs, decays, betas in zip(
            self._batches, self._rows, self._conv_outputs, mixed.split(self._conv_sizes), *gates, strict=True
        ):
            convolved = self.kernels.convolution(inputs, weight, bias, layer.activation)
            parts = [part.index_select(0, own) for part in split_heads(layer, convolved, beta.shape[1])]
            del convolved
            state = torch.stack([states[chain.parent] for chain in chains]) if chains[0].parent else None
            output, final = self.kernels.delta_rule(*parts, decays, betas, state, rows)
            states |= zip(chains, final.unbind(), strict=True)
            outputs.append(output)
        return concatenate(outputs).index_select(0, self._flat_order)


class ContinuedRecurrence:
    """ContinuedRecurrence runs the next tokens of one sequence from its past states, and records the new ones."""

    split = None

    def __init__(self, past: RecurrentStates, length: int, device: torch.device, kernels: Kernels) -> None:
        self._past, self._rows, self.kernels = past, PackedSequences([length], device), kernels
        self.states: RecurrentStates = {}

    def run(
        self, layer: Any, mixed: Tensor, decay: Tensor, beta: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Do what `TreeRecurrence.run` does."""
        history, state = self._past.get(layer.layer_idx) or (mixed.new_zeros(1, *weight.shape), None)
        mixed, width = torch.cat([history[0].T, mixed]), weight.shape[1]
        convolved = self.kernels.convolution(mixed, weight, bias, layer.activation)[width:]
        parts = split_heads(layer, convolved, beta.shape[1])
        output, state = self.kernels.delta_rule(*parts, decay, beta, state, self._rows)
        self.states[layer.layer_idx] = mixed[-width:].T[None].clone(memory_format=torch.contiguous_format), state
        return output


def split_heads(layer: Any, channels: Tensor, value_heads: int) -> list[Tensor]:
    """Split the convolution's output [T, C] into queries, keys and values [T, heads, D]."""
    values = value_heads * layer.head_v_dim
    keys = (channels.shape[1] - values) // 2
    parts, sizes = channels.split([keys, keys, values], dim=1), (layer.head_k_dim, layer.head_k_dim, layer.head_v_dim)
    return [part.unflatten(1, (-1, size)) for part, size in zip(parts, sizes, strict=True)]


def _chains(tree: TokenTree) -> list[_Chain]:
    nodes = {number: node for number, node in enumerate(tree.nodes) if node.end > node.start}
    children = Counter(node.parent for node in nodes.values())
    chains: list[_Chain] = []
    last_chain: dict[int | None, _Chain] = {}
    for number, node in nodes.items():
        chain, start = last_chain.get(node.parent), node.start
        if chain and children[node.parent] == 1:
            start = chain.end = min(node.end, chain.start + BATCH_TOKENS)
        for first in range(start, node.end, BATCH_TOKENS):
            chain = _Chain(first, min(node.end, first + BATCH_TOKENS), chain, chain.depth + 1 if chain else 0)
            chains.append(chain)
        assert chain
        last_chain[number] = chain
    return chains


def _batches(chains: list[_Chain]) -> Iterator[list[_Chain]]:
    """Yield chains of one depth, parents first and sorted by length, with at most BATCH_TOKENS in whole chunks."""
    batch: list[_Chain] = []
    tokens = 0
    for chain in sorted(chains, key=lambda chain: (chain.depth, chain.end - chain.start)):
        length = -((chain.start - chain.end) // CHUNK) * CHUNK
        if batch and (chain.depth != batch[0].depth or tokens + length > BATCH_TOKENS):
            yield batch
            batch, tokens = [], 0
        batch.append(chain)
        tokens += length
    yield batch


def enable_tree_recurrence(model: nn.Module) -> None:
    """Make the model's gated delta nets follow a tree whenever the model is called with `tree_recurrence`."""
    for layer in model.modules():
        if type(layer).__name__.endswith("GatedDeltaNet"):
            layer.forward = partial(_forward, layer, layer.forward)


def _forward(layer: Any, original: Callable[..., Tensor], hidden_states: Tensor, **options: Any) -> Tensor:
    if (tree := options.pop("tree_recurrence", None)) is None:
        return original(hidden_states, **options)
    hidden, convolution = hidden_states.flatten(0, 1), layer.conv1d
    beta = layer.in_proj_b(hidden).sigmoid()
    decay = -layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    # The projection gets no name here, so that it is freed as soon as it has been reordered.
    if split := tree.split:  # the recurrence runs on all tokens, and this rank's heads
        weight = _by_head(
            layer, convolution.weight.squeeze(1).T, lambda part: split.own_heads(part.movedim(0, 2)).movedim(2, 0)
        )
        gates = split.to_heads(decay), split.to_heads(beta)
        output = tree.run(
            layer, _by_head(layer, layer.in_proj_qkv(hidden), split.to_heads), *gates, weight.T.contiguous(), None
        )
        output = split.to_tokens(output)
    else:
        output = tree.run(
            layer, layer.in_proj_qkv(hidden), decay, beta, convolution.weight.squeeze(1), convolution.bias
        )
    output = output.flatten(0, 1)
    output = tree.kernels.gated_norm(layer.norm, output, layer.in_proj_z(hidden).reshape_as(output))
    return layer.out_proj(output.view(*hidden_states.shape[:2], -1))


def _by_head(layer: Any, channels: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of [rows, heads, D] to each of the queries, keys and values in `channels` [rows, C]."""
    return torch.cat([function(part).flatten(1) for part in split_heads(layer, channels, layer.num_v_heads)], 1)
