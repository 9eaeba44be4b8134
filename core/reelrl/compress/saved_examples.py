"""Write the anchor's mini-batches into a checkpoint, and read them back.

The layout is that of checkpoint format 1. Each group has a JSON record and a flattened tree of tensors: the prompt's
inputs and features, each episode's ids and loss mask, and the observations that have media.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten, treespec_dumps, treespec_loads

from reelrl.batching.examples import Example
from reelrl.models.families import Family
from reelrl.types import Completion, Span, derive_seed


def save_examples(examples: Sequence[Example], prefix: str) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
    """Return what a replay needs of the examples, as JSON records and named tensors."""
    records = []
    tensors: dict[str, Tensor] = {}
    for number, (_, same) in enumerate(groupby(examples, lambda example: (example.index[0], example.prompt))):
        group = list(same)
        observations = [
            (torch.tensor([row, span.start - example.prompt.end]), *_inputs_and_features(span))
            for row, example in enumerate(group)
            for span in example.spans[1:]
            if span.media
        ]
        episodes = list(map(_ids_and_mask, group))
        leaves, tree = tree_flatten((*_inputs_and_features(group[0].prompt), episodes, *observations))
        names = [None if leaf is None else f"{prefix}/{number}/{i}" for i, leaf in enumerate(leaves)]
        tensors |= {name: leaf.clone()[None] for name, leaf in zip(names, leaves, strict=True) if name}
        records.append(
            {"tree": treespec_dumps(tree), "leaves": names, "key": group[0].prompt_seed, "group": group[0].index[0]}
            | {"advantages": [e.advantage for e in group], "weights": [e.weight for e in group]}
        )
    return records, tensors


def _inputs_and_features(span: Span) -> tuple[dict[str, Tensor], Any]:
    inputs = {"input_ids": torch.tensor([span.tokens]), **(span.media.inputs if span.media else {})}
    return inputs, span.media and span.media.features


def _ids_and_mask(example: Example) -> tuple[Tensor, Tensor]:
    """Return the token ids that follow the prompt, and which of them the model sampled."""
    sampled, spans = {completion.span for completion in example.completions}, example.spans[1:]
    ids = [token for span in spans for token in span.tokens]
    return torch.tensor(ids), torch.tensor([span in sampled for span in spans for _ in span.tokens])


def load_examples(records: list[dict[str, Any]], read: Callable[[str], Tensor], family: Family) -> list[Example]:
    """Rebuild the examples. They have no sampled log-probs, which the anchor's loss does not use."""
    examples = []
    for number, record in enumerate(records):
        leaves = [name and read(name)[0] for name in record["leaves"]]
        inputs, features, episodes, *observations = tree_unflatten(leaves, treespec_loads(record["tree"]))
        prompt, seed = family.make_span(None, inputs, features=features), record["key"]
        with_media = {tuple(place.tolist()): encoded for place, *encoded in observations}
        for row, (ids, mask) in enumerate(episodes):
            spans, completions = [prompt], []
            # A span ends where the mask changes, or where one with media starts.
            ends = {
                len(ids),
                *(mask.diff().nonzero()[:, 0] + 1).tolist(),
                *(at for own, at in with_media if own == row),
            }
            while (start := spans[-1].end - prompt.end) < len(ids):
                if encoded := with_media.get((row, start)):
                    spans.append(family.make_span(spans[-1], encoded[0], features=encoded[1]))
                else:
                    spans.append(Span(spans[-1], tuple(ids[start : min(end for end in ends if end > start)].tolist())))
                if mask[start]:
                    completions.append(Completion(spans[-1], (0.0,) * len(spans[-1].tokens)))
            advantage, weight, index = (
                record["advantages"][row],
                record["weights"][row],
                (record.get("group", number), row),
            )
            examples.append(
                Example(tuple(spans), tuple(completions), advantage, weight, index, seed, derive_seed(seed, row))
            )
    return examples
