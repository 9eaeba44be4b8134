"""Decide which forward passes a rank runs, so that all ranks make the same collective calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from reelrl.batching.micro_batch import MicroBatch, collate
from reelrl.batching.packing import padding_batch
from reelrl.distributed.ranks import Ranks
from reelrl.distributed.sequence import SequenceSplit
from reelrl.models.policy import Policy


@dataclass(frozen=True)
class Pass:
    """A Pass is one call of the policy."""

    inputs: MicroBatch
    own: MicroBatch | None  # the micro-batch whose log-probs it returns; None for another rank's, and for padding
    is_last: bool


def plan_passes(policy: Policy, ranks: Ranks, batches: Sequence[MicroBatch], at_least: int = 0) -> Iterator[Pass]:
    """Yield this rank's passes for its micro-batches.

    Under sequence parallelism, the ranks of a group take turns: all of them run each one's micro-batches. Ranks that
    share sharded weights need equally many passes, so those with fewer add padding.
    """
    group = ranks.sequence
    counts = group.all_gather_object(len(batches))
    total = sum(counts)
    if ranks.shards.size > 1:
        total = max(at_least, *(ranks.world if group.size > 1 else ranks.shards).all_gather_object(total))
    turns = [(owner, number) for owner, count in enumerate(counts) for number in range(count)]
    for done, (owner, number) in enumerate(turns, 1):
        own = batches[number] if owner == group.index else None
        yield Pass(own if own and group.size == 1 else _shared(policy, ranks, owner, own), own, done == total)
    for done in range(len(turns) + 1, total + 1):
        yield Pass(padding_batch(policy.tree_options(), policy.device), None, done == total)


def _shared(policy: Policy, ranks: Ranks, owner: int, own: MicroBatch | None) -> MicroBatch:
    """Return the owner's micro-batch on every rank of its group. The tree travels without its pixels."""
    tree, options = ranks.sequence.broadcast_object(own and (own.tree, own.options), owner)
    batch = collate(tree, policy.tree_options().blocked_ids, options, torch.device("cpu"))
    return replace(batch, split=SequenceSplit(ranks.sequence, owner, tree.length))
