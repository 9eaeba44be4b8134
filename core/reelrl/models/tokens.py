"""What each place in a forward pass holds, for whatever acts on tokens between the blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


def signed(value: int) -> int:
    """The int64 with the same bits as this unsigned number."""
    return value - (value >> 63 << 64)


@dataclass(frozen=True)
class Tokens:
    """All are [B, T]."""

    samples: Tensor  # a key for the token's sample; for a prompt's tokens, the group's
    indices: Tensor  # the token's place in its sample, prompt included
    counted: Tensor  # false for padding, and for further copies of a prompt
    visual: Tensor

    @classmethod
    def of_prompt(cls, visual: Tensor, key: int, rows: int = 1, counted: bool = True) -> Self:
        """`visual` is [1, P]."""
        indices = torch.arange(visual.shape[1], device=visual.device).expand(rows, -1)
        is_first = (torch.arange(rows, device=visual.device) < counted)[:, None].expand_as(indices)
        return cls(torch.full_like(indices, signed(key)), indices, is_first, visual.expand_as(indices))

    @classmethod
    def of_replies(cls, keys: Sequence[int], lengths: Sequence[int], start: int, fed: Tensor, visual: Tensor) -> Self:
        """`fed` are the ids that go in. A reply's last token predicts nothing, and so counts as padding."""
        places = torch.arange(fed.shape[1], device=fed.device).expand_as(fed)
        samples = fed.new_tensor([[signed(key)] for key in keys]).expand_as(fed)
        counted = places < fed.new_tensor(lengths)[:, None] - 1
        return cls(samples, start + places, counted, visual)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            *(torch.cat(pair, dim=1) for pair in zip(vars(self).values(), vars(other).values(), strict=True))
        )
