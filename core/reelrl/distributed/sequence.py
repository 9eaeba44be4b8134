"""Split one micro-batch's tokens among several ranks, as DeepSpeed-Ulysses does (arXiv 2309.14509).

Each rank holds a slice of the tokens, with all heads. Around attention and the recurrent layers the ranks exchange
them, so that each holds all tokens, with a slice of the heads. Every exchange is a differentiable all-to-all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reelrl.distributed.group import RankGroup
from reelrl.distributed.layout import row_span


@dataclass(frozen=True)
class SequenceSplit:
    """A SequenceSplit is this rank's view of a micro-batch of T tokens that N ranks run together.

    The owner is the rank that packed the micro-batch. It alone has the pixels, and it computes the loss.
    """

    group: RankGroup
    owner: int  # its index in the group
    length: int  # T

    @property
    def is_owner(self) -> bool:
        return self.owner == self.group.index

    @property
    def size(self) -> int:
        """Return S, the number of tokens in each rank's slice. Copies of the last token fill up the last slices."""
        return -(-self.length // self.group.size)

    @property
    def start(self) -> int:
        """Return the index of this rank's first token."""
        return self.group.index * self.size

    def own_tokens(self, tensor: Tensor) -> Tensor:
        """Cut this rank's slice [..., S] from a CPU tensor [..., T]."""
        return tensor[..., torch.arange(self.start, self.start + self.size).clamp(max=self.length - 1)]

    def own_indices(self, indices: Tensor) -> Tensor:
        """Return those token indices that fall into this rank's slice, counted from its start."""
        return indices[(indices >= self.start) & (indices < self.start + self.size)] - self.start

    def own_heads(self, tensor: Tensor) -> Tensor:
        """Cut this rank's heads from a tensor [heads, ...], such as a weight."""
        return self._heads_by_rank(tensor[None])[self.group.index, 0]

    def to_heads(self, states: Tensor) -> Tensor:
        """Exchange [S, heads, ...] for [T, heads / N, ...]."""
        sizes = [self.size] * self.group.size
        return self._exchange(self._heads_by_rank(states).flatten(0, 1), sizes, sizes)[: self.length]

    def to_tokens(self, states: Tensor) -> Tensor:
        """Exchange [T, heads / N, ...] for [S, heads, ...]."""
        sizes = [self.size] * self.group.size
        if filler := sum(sizes) - self.length:
            states = torch.cat([states, states.new_zeros(filler, *states.shape[1:])])
        return self._exchange(states, sizes, sizes).unflatten(0, (-1, self.size)).transpose(0, 1).flatten(1, 2)

    def scatter(self, rows: Tensor, indices: Tensor) -> Tensor:
        """Send each of the owner's rows to the rank that has its token. `indices` [rows] are sorted, and on the CPU."""
        counts, nothing = [len(part) for part in self._by_slice(indices)], [0] * self.group.size
        return self._exchange(rows, counts if self.is_owner else nothing, self._with_owner(counts[self.group.index]))

    def balance(self, rows: Tensor, indices: Tensor) -> Tensor:
        """Give each rank an equal run of the rows. Each passes in those whose sorted `indices` lie in its slice.

        Otherwise the ranks that hold the prompt would wait while the others run the output layer on the replies.
        """
        held, wanted, own = self._by_slice(indices), self.equal_parts(len(indices)), self.group.index
        sent, received = [_overlap(held[own], part) for part in wanted], [_overlap(wanted[own], part) for part in held]
        return self._exchange(rows, sent, received)

    def gather(self, rows: Tensor, total: int) -> Tensor:
        """Join the ranks' `equal_parts` of `total` rows on the owner. The other ranks get no rows."""
        counts = [len(part) * self.is_owner for part in self.equal_parts(total)]
        return self._exchange(rows, self._with_owner(len(rows)), counts)

    def equal_parts(self, total: int) -> list[range]:
        """Return each rank's part of `total` rows."""
        return [row_span(total, rank, self.group.size) for rank in range(self.group.size)]

    def _heads_by_rank(self, states: Tensor) -> Tensor:
        """Reshape [S, heads, ...] to [N, S, heads / N, ...]. Key heads repeat if there are fewer than ranks."""
        if (heads := states.shape[1]) < self.group.size:
            states = states.repeat_interleave(self.group.size // heads, dim=1)
        return states.unflatten(1, (self.group.size, -1)).transpose(0, 1)

    def _by_slice(self, indices: Tensor) -> list[range]:
        bounds = torch.searchsorted(indices, torch.arange(self.group.size + 1) * self.size).tolist()
        return [range(*pair) for pair in pairwise(bounds)]

    def _with_owner(self, count: int) -> list[int]:
        return [count * (rank == self.owner) for rank in range(self.group.size)]

    def _exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return _AllToAll.apply(rows, sent, received, self.group.tensors)


def _overlap(first: range, second: range) -> int:
    return max(0, min(first.stop, second.stop) - max(first.start, second.start))


class _AllToAll(torch.autograd.Function):
    """This function sends so many rows to each rank and receives so many. Their gradients go back the same way."""

    @staticmethod
    def forward(context: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        context.way_back = received, sent, group
        output = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *context.way_back), None, None, None
