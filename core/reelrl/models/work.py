"""The part of a mini-batch that one prompt gives, and how it is kept in a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten, treespec_dumps, treespec_loads

from reelrl.types import Episode, Observation, Prompt, StopReason


@dataclass
class Work:
    """The episodes of one group whose loss is not zero. The lists and mappings are by episode."""

    prompt: Prompt
    episodes: list[Episode]
    weights: list[float]
    modality: str = ""
    movable: bool = True
    old: dict[int, Tensor] = field(default_factory=dict)
    reference: dict[int, Tensor] = field(default_factory=dict)
    # With a critic, for each token:
    values: dict[int, Tensor] = field(default_factory=dict)
    returns: dict[int, Tensor] = field(default_factory=dict)
    advantages: dict[int, Tensor] = field(default_factory=dict)

    def for_replay(self) -> Self:
        return replace(self, old={}, reference={})


def save_works(works: list[Work], prefix: str) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
    """What a replay needs, as JSON and tensors."""
    facts = []
    tensors: dict[str, Tensor] = {}
    for number, work in enumerate(works):
        tokens = [(torch.tensor(episode.ids), torch.tensor(episode.mask)) for episode in work.episodes]
        shown = [
            (torch.tensor([row, seen.start]), seen.encoded.inputs, seen.encoded.features)
            for row, episode in enumerate(work.episodes)
            for seen in episode.shown
        ]
        leaves, tree = tree_flatten((work.prompt.inputs, work.prompt.features, tokens, *shown))
        names = [None if leaf is None else f"{prefix}/{number}/{i}" for i, leaf in enumerate(leaves)]
        tensors |= {name: leaf.clone()[None] for name, leaf in zip(names, leaves, strict=True) if name}
        advantages = [episode.advantage for episode in work.episodes]
        numbers = {"key": work.prompt.key, "advantages": advantages, "weights": work.weights}
        facts.append({"tree": treespec_dumps(tree), "leaves": names} | numbers)
    return facts, tensors


def restore_works(facts: list[dict[str, Any]], read: Callable[[str], Tensor]) -> list[Work]:
    works = []
    for work in facts:
        leaves = [name and read(name)[0] for name in work["leaves"]]
        inputs, features, tokens, *shown = tree_unflatten(leaves, treespec_loads(work["tree"]))
        episodes = [
            Episode(ids.tolist(), mask.tolist(), [], 0.0, StopReason.END, advantage=advantage)
            for (ids, mask), advantage in zip(tokens, work["advantages"], strict=True)
        ]
        for place, *encoded in shown:
            episodes[int(place[0])].observations.append(Observation(int(place[1]), Prompt(*encoded)))
        works.append(Work(Prompt(inputs, features, work["key"]), episodes, work["weights"]))
    return works
