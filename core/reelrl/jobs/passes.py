"""Give each rank its part of a mini-batch, and run the backward passes on a schedule that the ranks agree on."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from reelrl.distributed.ranks import Ranks
from reelrl.models import scoring
from reelrl.models.model import Policy
from reelrl.models.work import Work
from reelrl.parallel.backend import Backend
from reelrl.parallel.balance import rebalance
from reelrl.types import Prompt

Loss = Callable[[Work, scoring.Scores], Tensor]


def share_out(policy: Policy, works: Sequence[Work], holders: Sequence[int], ranks: int) -> list[int]:
    """A rank for each, by tokens. One that leaves the rank that holds its media has to be encoded again."""
    prompts = [len(work.prompt) * (1 if policy.shared_prefix else len(work.episodes)) for work in works]
    costs = [tokens + sum(len(e.ids) for e in work.episodes) for tokens, work in zip(prompts, works, strict=True)]
    moving = [len(work.prompt) * (work.modality != "text") if work.movable else math.inf for work in works]
    return rebalance(costs, moving, holders, ranks)


def backward(
    policy: Policy,
    backend: Backend,
    ranks: Ranks,
    works: Sequence[Work],
    loss: Loss,
    temperature: float,
    with_entropy: bool = False,
) -> None:
    """Under sharding each pass gathers weights, so a rank with fewer prompts or micro-batches makes up the number."""
    schedule: list[tuple[Work, scoring.Lockstep | None]] = [(work, None) for work in works]
    if backend.lockstep:
        counted = sorted(
            ((scoring.count_passes(policy, work.prompt, work.episodes), work) for work in works), key=lambda c: -c[0]
        )
        agreed = [max(slot) for slot in zip_longest(*ranks.shards.gather([n for n, _ in counted]), fillvalue=0)] or [1]
        filler = Work(Prompt({"input_ids": torch.tensor([policy.stop_ids[:1] * 2])}), [], [])
        padded = [work for _, work in counted] + [filler] * (len(agreed) - len(works))
        schedule = [(work, scoring.Lockstep(n, backend.backward)) for work, n in zip(padded, agreed, strict=True)]
    for work, lockstep in schedule:
        scoring.backward(policy, work.prompt, work.episodes, partial(loss, work), temperature, with_entropy, lockstep)
