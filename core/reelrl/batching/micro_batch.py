"""A micro-batch holds a token tree, and what the loss needs for each sampled token in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reelrl.batching.examples import Example
from reelrl.batching.tree import Node, TokenTree
from reelrl.distributed.sequence import SequenceSplit


@dataclass(frozen=True)
class LogprobOptions:
    """These options say how the output layer turns logits into log-probs."""

    temperature: float = 1.0
    with_entropy: bool = False  # in passes that compute gradients
    block_placeholders: bool = True  # as the sampler does; false to compare with a server's raw log-probs


@dataclass(frozen=True)
class MicroBatch:
    """A MicroBatch is the input of one forward and backward pass. Its tensors are [L], on the model's device.

    Labels can't be the inputs shifted by one, since a prompt's last token predicts the first token of every reply.
    So `logit_indices` names the token whose hidden state predicts each label. Equal replies share those tokens, and
    keep their own advantages.
    """

    tree: TokenTree
    options: LogprobOptions
    lengths: tuple[int, ...]  # how many of the L tokens each of the tree's examples has
    logit_indices: Tensor
    labels: Tensor
    episode: Tensor
    loss_weights: Tensor
    advantages: Tensor
    rollout_logprobs: Tensor
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None
    split: SequenceSplit | None = None  # set while several ranks run it together; its tensors are then on the CPU


@dataclass(frozen=True)
class MiniBatch:
    """A MiniBatch is this rank's part of the data for one optimizer step."""

    examples: tuple[Example, ...]
    micro_batches: tuple[MicroBatch, ...]


def collate(tree: TokenTree, blocked: frozenset[int], options: LogprobOptions, device: torch.device) -> MicroBatch:
    """Collect the tokens that carry a loss. A token in `blocked` carries none, even if a server has sampled it."""
    by_example = [
        [token for token in _sampled_tokens(example, path) if token[1] not in blocked]
        for example, path in zip(tree.examples, tree.paths, strict=True)
    ]
    lengths = tuple(map(len, by_example))
    episode = torch.repeat_interleave(torch.tensor(lengths))
    indices, labels, logprobs = ([token[column] for own in by_example for token in own] for column in range(3))
    columns = {
        "logit_indices": torch.tensor(indices, dtype=torch.long),
        "labels": torch.tensor(labels, dtype=torch.long),
        "episode": episode,
        **_weights_and_advantages(tree.examples, lengths, blocked),
        "rollout_logprobs": torch.tensor(logprobs, dtype=torch.float32),
    }
    on_device: dict[str, Any] = {name: column.to(device, non_blocking=True) for name, column in columns.items()}
    return MicroBatch(tree, options, lengths, **on_device)


def _weights_and_advantages(
    examples: Sequence[Example], lengths: Sequence[int], blocked: frozenset[int]
) -> dict[str, Tensor]:
    advantages = [
        example.advantage[example.has_loss(blocked)]
        if isinstance(example.advantage, np.ndarray)
        else np.full(length, example.advantage)
        for example, length in zip(examples, lengths, strict=True)
    ]
    return {
        "loss_weights": torch.tensor(np.repeat([example.weight for example in examples], lengths), dtype=torch.float32),
        "advantages": torch.tensor(np.concatenate(advantages), dtype=torch.float32),
    }


def with_advantages(mini_batch: MiniBatch, examples: Sequence[Example], blocked: frozenset[int]) -> MiniBatch:
    """Give packed episodes the weights and advantages of these examples. One that has no example gets no loss."""
    batches, given = [], {(example.index, example.branch): example for example in examples}
    for batch in mini_batch.micro_batches:
        own = [given.get((each.index, each.branch)) or replace(each, weight=0.0) for each in batch.tree.examples]
        columns, device = _weights_and_advantages(own, batch.lengths, blocked), batch.labels.device
        on_device: dict[str, Any] = {name: column.to(device, non_blocking=True) for name, column in columns.items()}
        batches.append(replace(batch, **on_device))
    return replace(mini_batch, micro_batches=tuple(batches))


def _sampled_tokens(example: Example, path: list[Node]) -> Iterator[tuple[int, int, float]]:
    """Yield the logit index, the id and the engine's log-prob for each token of the example's completions."""
    logprobs = {completion.span: completion.logprobs for completion in example.completions}
    for parent, node in pairwise(path):
        if (tokens := node.span.tokens) and node.span in logprobs:
            indices = [parent.end - 1, *range(node.start, node.start + len(tokens) - 1)]
            yield from zip(indices, tokens, logprobs[node.span], strict=True)


def split_by_example(batches: Sequence[MicroBatch], values: Sequence[Tensor]) -> list[tuple[Example, Tensor]]:
    """Bring one [L] tensor for each micro-batch to the CPU in a single copy, and pair each example with its part."""
    if not batches:
        return []
    parts = torch.cat(list(values)).cpu().split([length for batch in batches for length in batch.lengths])
    return list(zip((example for batch in batches for example in batch.tree.examples), parts, strict=True))


def flatten(mini_batches: Sequence[MiniBatch]) -> list[MicroBatch]:
    """Return the micro-batches of all the mini-batches, in order."""
    return [batch for mini_batch in mini_batches for batch in mini_batch.micro_batches]


def with_values(mini_batches: Sequence[MiniBatch], **fields: Sequence[Tensor]) -> list[MiniBatch]:
    """Set fields of the micro-batches. Each keyword has one tensor for each of `flatten(mini_batches)`."""
    values: Iterator[dict[str, Any]] = (
        dict(zip(fields, own, strict=True)) for own in zip(*fields.values(), strict=True)
    )
    return [
        replace(mini_batch, micro_batches=tuple(replace(batch, **next(values)) for batch in mini_batch.micro_batches))
        for mini_batch in mini_batches
    ]
