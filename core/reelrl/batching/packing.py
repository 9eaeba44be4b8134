"""Decide which examples go into which micro-batch."""

from collections.abc import Hashable, Iterator, Sequence

import torch

from reelrl.batching.examples import Example
from reelrl.batching.micro_batch import LogprobOptions, MicroBatch, collate
from reelrl.batching.tree import TokenTree, TreeOptions
from reelrl.types import Span


def pack(
    examples: Sequence[Example], budget: int, tree: TreeOptions, logprobs: LogprobOptions, device: torch.device
) -> list[MicroBatch]:
    """Pack the examples into micro-batches of about `budget` tokens. An example is never cut."""
    batches, packed = [], set[Hashable]()
    for chosen in (_pack_trees if tree.share_prompts else _pack_rows)(examples, budget, tree):
        batches.append(collate(TokenTree(chosen, tree, frozenset(packed)), tree.blocked_ids, logprobs, device))
        packed |= {(example.index[0], example.prompt) for example in chosen}
    return batches


def padding_batch(tree: TreeOptions, device: torch.device) -> MicroBatch:
    """Return a micro-batch without a loss, for a rank that has to join the other ranks' collectives."""
    prompt = Span(None, (tree.pad_id,) * 2)
    (batch,) = pack([Example((prompt, Span(prompt, (tree.pad_id,))), ())], 1, tree, LogprobOptions(), device)
    return batch


def _pack_trees(examples: Sequence[Example], budget: int, options: TreeOptions) -> list[list[Example]]:
    """Put each prompt's tree into the first micro-batch that has room for it."""
    by_prompt: dict[Hashable, list[Example]] = {}
    for number, example in enumerate(examples):
        by_prompt.setdefault(options.node_key(example, number, 0), []).append(example)
    batches: list[list[Example]] = []
    sizes: list[int] = []
    for part, size in (part for tree in by_prompt.values() for part in _split_tree(tree, budget, options)):
        place = next((place for place, used in enumerate(sizes) if used + size <= budget), len(sizes))
        if place == len(sizes):
            batches.append([])
            sizes.append(0)
        batches[place] += part
        sizes[place] += size
    return batches


def _split_tree(examples: list[Example], budget: int, options: TreeOptions) -> Iterator[tuple[list[Example], int]]:
    """Split a tree between its examples, and yield each part with its number of tokens.

    Every part repeats the prompt. To limit that cost, a part's branches may be as long as the prompt, or the budget.
    """
    prompt = examples[0].prompt.end
    part: list[Example] = []
    branches: dict[Hashable, int] = {}
    for number, example in enumerate(examples):
        after_prompt = enumerate(example.spans[1:], 1)
        own = {(span, options.node_key(example, number, depth)): len(span.tokens) for depth, span in after_prompt}
        if part and sum((branches | own).values()) > max(budget, prompt):
            yield part, prompt + sum(branches.values())
            part, branches = [], {}
        part.append(example)
        branches.update(own.items())
    yield part, prompt + sum(branches.values())


def _pack_rows(examples: Sequence[Example], budget: int, options: TreeOptions) -> list[list[Example]]:
    """Batch only examples of one prompt, since the outputs of an unknown processor don't stack in any one way."""
    stackable: dict[Hashable, list[Example]] = {}
    for number, example in enumerate(examples):
        has_later_media = any(span.media for span in example.spans[1:])
        stackable.setdefault(number if has_later_media else example.prompt, []).append(example)
    return [
        [rows[index] for index in batch]
        for rows in stackable.values()
        for batch in split_by_tokens([example.spans[-1].end for example in rows], budget)
    ]


def split_by_tokens(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Group indices by similar length, so that each group fits the budget once it is padded to its longest."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
