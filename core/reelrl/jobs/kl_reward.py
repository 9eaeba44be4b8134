"""Turn the KL to the starting model into a penalty on each token's reward."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from reelrl.algo.advantages import TokenValues
from reelrl.algo.kl import estimate_kl
from reelrl.batching.examples import EpisodeIndex
from reelrl.batching.micro_batch import MiniBatch, flatten, split_by_example
from reelrl.runs.folder import Metrics
from reelrl.trainer.trainer import Trainer
from reelrl.types import Group


def kl_penalties(
    mini_batches: Sequence[MiniBatch], groups: Sequence[Group], trainer: Trainer
) -> tuple[dict[EpisodeIndex, TokenValues], Metrics]:
    """Return the penalty on each token that any rank's episodes sampled, and the mean KL.

    The micro-batches must have their reference log-probs, and outside bypass mode their old ones.
    """
    settings, batches, estimates = trainer.settings.objective, flatten(mini_batches), []
    for batch in batches:
        old_logprobs = batch.rollout_logprobs if settings.bypass_mode else batch.old_logprobs
        assert old_logprobs is not None and batch.ref_logprobs is not None
        estimates.append(estimate_kl(old_logprobs, batch.ref_logprobs, settings.kl_reward_estimator))
    local, blocked = dict[EpisodeIndex, NDArray[np.float32]](), trainer.policy.tree_options().blocked_ids
    for example, own in split_by_example(batches, estimates):
        length = groups[example.index[0]].episodes[example.index[1]].response_length
        places = np.arange(length)[example.token_indices][example.has_loss(blocked)]
        local.setdefault(example.index, np.zeros(length, np.float32))[places] = own.numpy()
    by_episode = {index: own for each in trainer.ranks.world.all_gather_object(local) for index, own in each.items()}
    penalties = {index: settings.kl_reward_coef * own.astype(np.float64) for index, own in by_episode.items()}
    return penalties, {"kl_in_reward": fmean([float(own.mean()) for own in by_episode.values()] or [0.0])}
