"""Where a pipeline would cut the language model, and what a codec must know of the tokens that cross there."""

from itertools import accumulate
from typing import Protocol

from torch import Tensor

from reelrl.models.tokens import Tokens


def boundaries(blocks: int, stages: int) -> list[int]:
    """The last block of each stage but the last. The first `blocks % stages` stages have one block more."""
    stages = min(stages, blocks)
    sizes = [blocks // stages + (stage < blocks % stages) for stage in range(stages)]
    return [end - 1 for end in accumulate(sizes[:-1])]


class Codec(Protocol):
    kept: int  # numbers that would be sent for each token

    def __call__(self, block: int, hidden: Tensor, tokens: Tokens, step: int) -> Tensor:
        """What the next stage would get for `hidden` [B, T, H]."""
        ...
