"""Find where a pipeline would cut the language model, and define the codec that acts there."""

from itertools import accumulate
from typing import Protocol

from torch import Tensor

from reelrl.compress.token_info import TokenInfo


def stage_boundaries(blocks: int, stages: int) -> list[int]:
    """Return the last block of each stage but the last. The first `blocks % stages` stages have one block more."""
    stages = min(stages, blocks)
    sizes = [blocks // stages + (stage < blocks % stages) for stage in range(stages)]
    return [end - 1 for end in accumulate(sizes[:-1])]


class Codec(Protocol):
    """A Codec compresses hidden states, and decompresses them again."""

    def bytes_per_token(self, element_size: int) -> float:
        """Return the bytes that would cross the boundary for each token, if the model's numbers have this size."""
        ...

    def __call__(self, block: int, hidden: Tensor, tokens: TokenInfo, step: int) -> Tensor:
        """Return what the next stage would get for `hidden` [T, H]."""
        ...
