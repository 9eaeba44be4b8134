"""Run a model's attention and output layer on a micro-batch that is split among ranks, and check the split."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reelrl.batching.micro_batch import MicroBatch
from reelrl.config import Settings
from reelrl.distributed.sequence import SequenceSplit
from reelrl.errors import InputError
from reelrl.models.attention import LINEAR, layer_types
from reelrl.models.families import Family
from reelrl.models.tree_attention import TreeAttention


class SplitAttention:
    """SplitAttention runs the tree's attention on all tokens and this rank's heads."""

    def __init__(self, attention: TreeAttention, split: SequenceSplit) -> None:
        self._attention, self._split = attention, split

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Map this rank's queries, keys and values [1, heads, S, D] to [1, S, heads, D]."""
        query, key, value = (
            self._split.to_heads(states[0].transpose(0, 1)).transpose(0, 1)[None] for states in (query, key, value)
        )
        return self._split.to_tokens(self._attention.attend(layer, query, key, value, scale)[0])[None]


def score_split(hidden: Tensor, batch: MicroBatch, score: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Apply `score` to the labels and the states that predict them, an equal share on each rank.

    `hidden` [S, H] is this rank's slice. The owner gets all L scores, in the order of the labels. The others get none,
    and their backward pass starts from that empty tensor.
    """
    split, device = batch.split, hidden.device
    assert split is not None
    indices, order = torch.sort(batch.logit_indices, stable=True)
    own = split.equal_parts(len(indices))[split.group.index]
    rows = hidden.index_select(0, split.own_indices(indices).to(device, non_blocking=True))
    labels = batch.labels[order[own.start : own.stop]].to(device, non_blocking=True)
    scores = split.gather(score(split.balance(rows, indices), labels), len(indices))
    return scores.index_select(0, order.argsort()[: len(scores)].to(device, non_blocking=True))


def sequence_sizes(family: Family, settings: Settings, ranks: int) -> list[int]:
    """Return the values of `parallel.sequence` that work for this model on this many ranks."""
    if not (family.shares_prefix and settings.train.shared_prefix):
        return [1]
    counts = _head_counts(family.config)
    return [
        size
        for size in range(1, ranks + 1)
        if ranks % size == 0 and all(not heads % size and not (keys % size and size % keys) for heads, keys in counts)
    ]


def check_sequence_size(family: Family, settings: Settings, ranks: int) -> None:
    """Refuse a `parallel.sequence` that can't work, and name those that would."""
    if (size := settings.parallel.sequence) in (sizes := sequence_sizes(family, settings, ranks)):
        return
    if not settings.train.shared_prefix:
        raise InputError(f"parallel.sequence={size} needs train.shared_prefix=true; set that, or parallel.sequence=1")
    if not family.shares_prefix:
        raise InputError(f"{family.config.model_type} models can't split a sequence; set parallel.sequence=1")
    layers = zip(("attention", "recurrent"), _head_counts(family.config), strict=False)
    heads = ", and ".join(f"{heads} {kind} heads with {keys} key heads" for kind, (heads, keys) in layers)
    raise InputError(
        f"parallel.sequence is {size}, which does not divide the model's {heads}; "
        f"on {ranks} ranks, set it to one of {', '.join(map(str, sizes))}"
    )


def _head_counts(config: Any) -> list[tuple[int, int]]:
    """Return the heads and the key heads of each kind of layer."""
    text = config.get_text_config()
    counts = [(text.num_attention_heads, getattr(text, "num_key_value_heads", None) or text.num_attention_heads)]
    if LINEAR in layer_types(config):
        counts.append((text.linear_num_value_heads, text.linear_num_key_heads))
    return counts
