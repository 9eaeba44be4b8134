"""Qwen3.5's gated delta net over a token tree.

No mask can keep the branches of a recurrent layer apart, so the layer's forward pass is replaced. The projections run
once on the flat tokens. The convolution reads each token's predecessors along its own path. The delta rule runs once
for each depth of the tree, and starts each branch from its parent's final state.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from reelrl.batching.tree import TokenTree
from reelrl.distributed.sequence import SequenceSplit

CHUNK = 64  # the delta rule pads a row to a multiple of this in any case


@dataclass
class _Chain:
    """A _Chain is a run of tokens in which the tree does not branch."""

    number: int
    start: int
    end: int
    parent: "_Chain | None"
    depth: int


class TreeRecurrence:
    """TreeRecurrence holds the indices with which all recurrent layers of one forward pass follow the tree.

    Index T, one past the last token, reads a row of zeros.
    """

    def __init__(
        self, tree: TokenTree, kernel_size: int, device: torch.device, split: SequenceSplit | None = None
    ) -> None:
        self.split = split
        chains, self._zeros = _chains(tree), tree.length
        read = torch.cat([self._with_history(chain, kernel_size - 1) for chain in chains])
        written = torch.cat([torch.arange(c.start, c.end) + (c.number + 1) * (kernel_size - 1) for c in chains])
        self.conv_inputs, self.conv_outputs = (index.to(device, non_blocking=True) for index in (read, written))
        rows = [(batch, self._padded_rows(batch)) for batch in _batches(chains)]
        self.batches = [(batch, index.to(device, non_blocking=True)) for batch, index in rows]
        # Padding has the largest index, so the first T of the sorted places are those of the real tokens.
        order = torch.cat([index.flatten() for _, index in rows]).argsort()[: tree.length]
        self.flat_order = order.to(device, non_blocking=True)

    def _with_history(self, chain: _Chain, count: int) -> Tensor:
        """Return the chain's token indices, after those of the `count` tokens that precede it on its path."""
        history: list[int] = []
        ancestor = chain.parent
        while ancestor and len(history) < count:
            history = [*range(max(ancestor.start, ancestor.end - count + len(history)), ancestor.end), *history]
            ancestor = ancestor.parent
        before = torch.tensor([self._zeros] * (count - len(history)) + history, dtype=torch.long)
        return torch.cat([before, torch.arange(chain.start, chain.end)])

    def _padded_rows(self, chains: list[_Chain]) -> Tensor:
        starts, ends = torch.tensor([(chain.start, chain.end) for chain in chains]).T[..., None]
        index = starts + torch.arange(max(chain.end - chain.start for chain in chains))
        return index.masked_fill(index >= ends, self._zeros)


def _chains(tree: TokenTree) -> list[_Chain]:
    nodes = {number: node for number, node in enumerate(tree.nodes) if node.end > node.start}
    children = Counter(node.parent for node in nodes.values())
    chains: list[_Chain] = []
    chain_of: dict[int | None, _Chain] = {}
    for number, node in nodes.items():
        parent = chain_of.get(node.parent)
        if parent and children[node.parent] == 1:
            parent.end, chain_of[number] = node.end, parent
        else:
            chain_of[number] = _Chain(len(chains), node.start, node.end, parent, parent.depth + 1 if parent else 0)
            chains.append(chain_of[number])
    return chains


def _batches(chains: list[_Chain]) -> Iterator[list[_Chain]]:
    """Yield chains of one depth and of similar length, parents first, so that at most half of a row is padding."""

    def bucket(chain: _Chain) -> tuple[int, int]:
        return chain.depth, ((chain.end - chain.start - 1) // CHUNK).bit_length()

    for _, batch in groupby(sorted(chains, key=bucket), bucket):
        yield list(batch)


def enable_tree_recurrence(model: nn.Module) -> None:
    """Make the model's gated delta nets follow a tree whenever the model is called with `tree_recurrence`."""
    for layer in model.modules():
        if type(layer).__name__.endswith("GatedDeltaNet"):
            layer.forward = partial(_forward, layer, layer.forward)


def _forward(layer: Any, original: Callable[..., Tensor], hidden_states: Tensor, **options: Any) -> Tensor:
    if (tree := options.pop("tree_recurrence", None)) is None:
        return original(hidden_states, **options)
    kernels: Any = sys.modules[type(layer).__module__]  # transformers' functions, which use fused kernels if installed
    hidden = hidden_states[0]
    mixed, weight, widths = (
        layer.in_proj_qkv(hidden),
        layer.conv1d.weight.squeeze(1),
        [layer.key_dim, layer.key_dim, layer.value_dim],
    )
    beta = layer.in_proj_b(hidden).sigmoid()
    decay = -layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    if split := tree.split:  # from here on, this rank has all tokens and some of the heads
        sizes = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
        parts = [
            split.to_heads(p.unflatten(1, (-1, n))).flatten(1)
            for p, n in zip(mixed.split(widths, 1), sizes, strict=True)
        ]
        filters = [
            split.own_heads(w.unflatten(0, (-1, n))).flatten(0, 1)
            for w, n in zip(weight.split(widths), sizes, strict=True)
        ]
        mixed, weight, widths = torch.cat(parts, dim=1), torch.cat(filters), [part.shape[1] for part in parts]
        beta, decay = split.to_heads(beta), split.to_heads(decay)
    mixed = _with_zeros(mixed)[tree.conv_inputs].T[None]
    mixed = kernels.causal_conv1d_fn(mixed, weight, activation=layer.activation)  # it has no bias
    mixed = _with_zeros(mixed[0].T[tree.conv_outputs])
    beta, decay = _with_zeros(beta), _with_zeros(decay)  # so padding leaves the state as it is

    outputs, states = [], dict[int, Tensor]()
    for chains, index in tree.batches:
        query, key, value = mixed[index].split(widths, dim=-1)
        output, final = kernels.torch_chunk_gated_delta_rule(
            query.unflatten(-1, (-1, layer.head_k_dim)),
            key.unflatten(-1, (-1, layer.head_k_dim)),
            value.unflatten(-1, (-1, layer.head_v_dim)),
            g=decay[index],
            beta=beta[index],
            initial_state=torch.stack([states[chain.parent.number] for chain in chains]) if chains[0].parent else None,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        states |= zip((chain.number for chain in chains), final.unbind(), strict=True)
        outputs.append(output.flatten(0, 1))
    output = torch.cat(outputs)[tree.flat_order]
    output = (split.to_tokens(output) if split else output).flatten(0, 1)
    output = layer.norm(output, layer.in_proj_z(hidden).view_as(output))
    return layer.out_proj(output.view(1, len(hidden), -1))


def _with_zeros(rows: Tensor) -> Tensor:
    return pad(rows, (0, 0, 0, 1))
