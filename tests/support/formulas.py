"""Call the advantage estimators and the losses on plain numbers."""

from functools import partial

from reelrl.algo.advantages import ESTIMATORS
from reelrl.algo.losses import POLICY_LOSSES, regularized
from reelrl.types import Episode, Group, Reward, Span
from samples import question


def group_of(rewards):
    return Group(question("Why?"), Span(None, (1,)), tuple(Episode((), Reward(reward)) for reward in rewards))


def advantages_of(rewards, estimator):
    return ESTIMATORS[estimator](group_of(rewards))


def objective(settings):
    return regularized(partial(POLICY_LOSSES[settings.loss], settings=settings), settings)
