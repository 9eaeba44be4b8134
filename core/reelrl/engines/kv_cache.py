"""Keep the keys and values of all prompts and replies in one buffer for each layer, and hand out places in it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import Tensor


class Extent(NamedTuple):
    """An Extent is a run of neighbouring slots in the KV cache. A sequence lies in any number of them, in order."""

    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


class KVCache:
    """The KVCache is allocated once, and nothing in it ever moves. Sequences share a prefix by holding its extents.

    Slots are handed out in whole blocks, and a block is free again once all that hold it have released it.
    """

    def __init__(self, tokens: int, block: int) -> None:
        self.block, self._holders = block, np.zeros(-(-tokens // block), np.int32)
        self.size = len(self._holders) * block  # one more block follows, for the rows that only pad a batch
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values [slots, heads, D]

    @property
    def free(self) -> int:
        """Return the number of slots that nothing holds."""
        return self.size - int(np.count_nonzero(self._holders)) * self.block

    def rounded(self, tokens: int) -> int:
        """Return the number of slots that this many tokens take."""
        return -(-tokens // self.block) * self.block

    def allocate(self, tokens: int) -> list[Extent]:
        """Hold free slots for this many tokens: in the first gap that takes them all, or else in the largest gaps."""
        edges = np.flatnonzero(np.diff(self._holders == 0, prepend=False, append=False)) * self.block
        gaps = [Extent(start, end - start) for start, end in edges.reshape(-1, 2).tolist()]
        assert tokens <= self.free
        self.hold(extents := first_tokens(sorted(gaps, key=lambda gap: -min(gap.length, tokens)), tokens))
        return extents

    def hold(self, extents: Iterable[Extent], change: int = 1) -> None:
        """Keep these extents from being handed out, until they are released as often as they were held."""
        for extent in extents:
            self._holders[extent.start // self.block : self.rounded(extent.end) // self.block] += change

    def release(self, extents: Iterable[Extent]) -> None:
        self.hold(extents, -1)

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store keys and values [T, heads, D] in these slots [T], and return the layer's buffers."""
        if layer not in self.layers:  # only the model's own code knows their shapes
            size = self.size + self.block  # zeros, since a mask hides any unwritten slot but one that holds NaN
            self.layers[layer] = keys.new_zeros(size, *keys.shape[1:]), values.new_zeros(size, *values.shape[1:])
        all_keys, all_values = self.layers[layer]
        return all_keys.index_copy_(0, slots, keys), all_values.index_copy_(0, slots, values)


def first_tokens(extents: Iterable[Extent], count: int) -> list[Extent]:
    """Return the extents of a sequence's first `count` tokens."""
    found = []
    for start, length in extents:
        if count <= 0:
            break
        found.append(Extent(start, min(length, count)))
        count -= length
    return found


def last_tokens(extents: list[Extent], count: int) -> list[Extent]:
    """Return the extents of a sequence's last `count` tokens."""
    clipped = zip(reversed(extents), first_tokens(reversed(extents), count), strict=False)
    return [Extent(whole.end - length, length) for whole, (_, length) in clipped][::-1]
