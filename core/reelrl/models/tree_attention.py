"""Softmax attention over a token tree: query q sees key k when k <= q < subtree_end[k]. No [T, T] mask is built."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from reelrl.batching.tree import TokenTree
from reelrl.models import attention
from reelrl.models.kernels import Kernels

MIN_QUERIES, MAX_QUERIES = 128, 1024  # in a masked block: short runs are joined, and long ones are cut
FLEX_BLOCK = 128


@dataclass(frozen=True)
class _Block:
    """A _Block is a range of queries. It has either `keys` and a mask, or is one causal run after its `ancestors`."""

    start: int
    end: int
    keys: Tensor | None = None  # those that any of the queries can see
    ancestors: Tensor | None = None  # None for a run that starts at a root


class TreeAttention:
    """TreeAttention serves all layers of one forward pass, by blocks of SDPA or by FlexAttention.

    FlexAttention has no backward pass on a CPU, so the blocks are the plain path that it is tested against.
    """

    def __init__(self, tree: TokenTree, windows: Sequence[int | None], device: torch.device, kernels: Kernels) -> None:
        """Prepare for a tree. `windows` has each layer's sliding window, or None where it has full attention."""
        self._tree, self._windows, self._device, self._flex = tree, windows, device, kernels.flex_attention
        self._subtree_end = tree.subtree_end.to(device, non_blocking=True)
        self._offsets = tree.offsets.to(device, non_blocking=True)
        self._blocks: dict[int | None, list[_Block]] = {}  # by window
        self._masks: dict[tuple[int | None, int], Tensor] = {}  # by window and first query

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Map queries, keys and values [1, heads, T, D] to [1, T, heads, D]."""
        window = self._windows[layer]
        if self._flex and window is None and self._tree.length > FLEX_BLOCK:  # one block would recompile it
            output = self._flex(query, key, value, self.block_mask, scale)
        else:
            output = self._attend_in_blocks(query, key, value, scale, window)
        return output.transpose(1, 2).contiguous()

    def _attend_in_blocks(self, query: Tensor, key: Tensor, value: Tensor, scale: Any, window: int | None) -> Tensor:
        if window not in self._blocks:
            self._blocks[window] = list(self._plan(window))
        blocks, outputs = self._blocks[window], []
        is_small = sum((b.end - b.start) * len(b.keys) for b in blocks if b.keys is not None) <= attention.MASK_ELEMENTS

        def run(block: _Block, queries: Tensor, key: Tensor, value: Tensor) -> Tensor:
            assert block.keys is not None
            if (mask := self._masks.get((window, block.start))) is None:
                mask = self._mask(block, window, queries.dtype)
                self._masks |= {(window, block.start): mask} if is_small else {}
            key, value = key.index_select(2, block.keys), value.index_select(2, block.keys)
            return attention.masked_attention(queries, key, value, mask, scale)

        parts = (states.split([block.end - block.start for block in blocks], dim=2) for states in (query, key, value))
        for block, queries, keys, values in zip(blocks, *parts, strict=True):
            if block.ancestors is not None:
                outputs.append(
                    attention.BranchAttention.apply(queries, key, value, block.ancestors, block.start, scale)
                )
            elif block.keys is None:
                outputs.append(attention.masked_attention(queries, keys, values, None, scale))
            elif is_small or not torch.is_grad_enabled():
                outputs.append(run(block, queries, key, value))
            else:  # the masks and the copies of the keys would grow with the square of the length
                outputs.append(checkpoint(run, block, queries, key, value, use_reentrant=False))
        return torch.cat(outputs, dim=2)

    def _plan(self, window: int | None) -> Iterator[_Block]:
        """Give each long run of tokens that needs no mask a block of its own, and cut the rest into masked blocks."""
        tree, start = self._tree, 0
        is_child = tree.subtree_end[:-1] > torch.arange(1, tree.length)  # whether a token follows its own parent
        for first, end in pairwise([0, *((~is_child).nonzero()[:, 0] + 1).tolist(), tree.length]):
            length, depth = end - first, int(tree.offsets[first])
            is_in_window = window is None or depth + length <= window
            if length >= MIN_QUERIES and is_in_window and (not depth or self._device.type == "cpu"):
                if start < first:
                    yield self._block(start, first, window)
                ancestors = (tree.subtree_end[:first] > first).nonzero()[:, 0] if depth else None
                yield _Block(first, end, ancestors=ancestors)
                start = end
            while end - start >= MIN_QUERIES:
                yield self._block(start, min(end, start + MAX_QUERIES), window)
                start = min(end, start + MAX_QUERIES)
        if start < tree.length:
            yield self._block(start, tree.length, window)

    def _block(self, start: int, end: int, window: int | None) -> _Block:
        """Return a block whose keys are its own tokens, and the ancestors of its first that are in their window."""
        is_key, offsets = self._tree.subtree_end[:end] > start, self._tree.offsets
        if window is not None:
            is_key &= offsets[:end] > offsets[start:end].min() - window
        return _Block(start, end, keys=is_key.nonzero()[:, 0].to(self._device, non_blocking=True))

    def _mask(self, block: _Block, window: int | None, dtype: torch.dtype) -> Tensor:
        queries, keys = torch.arange(block.start, block.end, device=self._device)[:, None], block.keys
        assert keys is not None
        visible = (keys <= queries) & (queries < self._subtree_end[keys])
        if window is not None:
            visible &= self._offsets[queries] - self._offsets[keys] < window
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)

    @cached_property
    def block_mask(self) -> BlockMask:
        """Return FlexAttention's mask. Which blocks are empty or full follows from the subtrees' ends alone."""
        length = self._tree.length
        ends = pad(self._tree.subtree_end, (0, -length % FLEX_BLOCK))
        by_block, starts = ends.view(-1, FLEX_BLOCK), torch.arange(0, length, FLEX_BLOCK)
        queries, keys = starts[:, None], starts[None]
        full = (keys < queries) & (by_block.amin(1) >= queries + FLEX_BLOCK)
        partial = (keys <= queries) & (by_block.amax(1) > queries) & ~full
        subtree_end = ends.to(self._device, non_blocking=True)

        def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < subtree_end[key])

        def compressed(blocks: Tensor) -> list[Tensor]:
            rows = blocks.sum(1), blocks.int().argsort(dim=1, descending=True, stable=True)
            return [tensor.int()[None, None].to(self._device, non_blocking=True) for tensor in rows]

        (counts, indices), (full_counts, full_indices) = compressed(partial), compressed(full)
        return BlockMask.from_kv_blocks(
            counts, indices, full_counts, full_indices, FLEX_BLOCK, is_visible, seq_lengths=(length, length)
        )
