"""Decide which rank trains on each group of a mini-batch."""

import math
from collections.abc import Sequence
from dataclasses import replace

from reelrl.batching.examples import Example
from reelrl.distributed.balance import rebalance
from reelrl.distributed.ranks import Ranks
from reelrl.rollout.encoding import Encoder
from reelrl.types import Group


def local_examples(
    examples: Sequence[Example], groups: Sequence[Group], encoder: Encoder, ranks: Ranks, shared_prefix: bool
) -> list[Example]:
    """Return this rank's part of a mini-batch, balanced by tokens.

    A group stays on the rank that sampled it, unless moving it pays for decoding and encoding its media again.
    """
    by_group: dict[int, list[Example]] = {}
    for example in examples:
        by_group.setdefault(example.index[0], []).append(example)
    costs = [_tokens(own, shared_prefix) for own in by_group.values()]
    owners = [groups[number].owner for number in by_group]
    places = rebalance(costs, [_cost_of_moving(groups[number]) for number in by_group], owners, ranks.size)
    local: list[Example] = []

    def take() -> None:
        for (number, own), place in zip(by_group.items(), places, strict=True):
            if place == ranks.rank and place != groups[number].owner and groups[number].prompt.media:
                prompt = encoder.reencode_prompt(groups[number])
                local.extend(replace(example, spans=(prompt, *example.spans[1:])) for example in own)
            elif place == ranks.rank:
                local.extend(own)

    ranks.run_and_gather(take)
    return local


def _tokens(examples: list[Example], shared_prefix: bool) -> int:
    prompts = [example.prompt for example in examples]
    repeats = sum(prompt.end for prompt in prompts) - sum(prompt.end for prompt in set(prompts))
    return sum(example.spans[-1].end for example in examples) - repeats * shared_prefix


def _cost_of_moving(group: Group) -> float:
    """Return infinity for a group whose pixels another rank can't make again from the question."""
    branches = [branch for episode in group.episodes for branch in episode.branches]
    has_observed_media = any(span.media for branch in branches for span in branch.observations)
    has_other_prompts = any(branch.spans[0] != group.prompt for branch in branches)
    if group.events or group.from_env or has_observed_media or has_other_prompts:
        return math.inf
    return group.prompt.end if group.prompt.media else 0
