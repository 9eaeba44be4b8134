"""Describe each token of a micro-batch, for a codec that acts on hidden states between the blocks."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from reelrl.batching.micro_batch import MicroBatch


def as_int64(value: int) -> int:
    """Return the int64 that has the same bits as this unsigned number."""
    return value - (value >> 63 << 64)


@dataclass(frozen=True)
class TokenInfo:
    """TokenInfo identifies each token in a way that does not depend on how its example was packed."""

    seeds: Tensor  # [T]: the seed of the token's sample, or of its group for a token of the prompt
    offsets: Tensor  # [T]: the token's place in its sample, prompt included
    counted: Tensor  # [N]: the indices of the tokens that are neither padding nor a further copy of a prompt
    is_visual: Tensor  # [T]: which tokens stand for an image or a video

    @classmethod
    def of(cls, batch: MicroBatch, placeholder_ids: list[int], device: torch.device) -> Self:
        """Describe the tokens of a micro-batch that this rank runs, on the device."""
        tree = batch.tree
        seeds = torch.zeros_like(tree.tokens)
        for node in tree.nodes:
            seed = node.example.prompt_seed if node.parent is None else node.example.reply_seed
            seeds[node.start : node.end] = as_int64(seed)
        counted = torch.cat([torch.arange(node.start, node.end) for node in tree.counted_nodes])
        tokens, offsets = tree.tokens, tree.offsets
        if split := batch.split:
            (tokens, seeds, offsets), counted = (
                map(split.own_tokens, (tokens, seeds, offsets)),
                split.own_indices(counted),
            )
        is_visual = torch.isin(tokens, torch.tensor(placeholder_ids, dtype=torch.long))
        return cls(*(tensor.to(device, non_blocking=True) for tensor in (seeds, offsets, counted, is_visual)))
