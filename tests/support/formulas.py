"""Call the advantage estimators and the losses on plain numbers."""

from reelrl.algo.advantages import ESTIMATORS
from reelrl.algo.objective import whole_loss
from reelrl.algo.plugins import built_in
from reelrl.types import Completion, Episode, Group, Reward, Span
from samples import question


def group_of(rewards, lengths=None, parts=None):
    prompt, episodes = Span(None, (1,)), []
    for number, reward in enumerate(rewards):
        length = lengths[number] if lengths else 1
        reply = Completion(Span(prompt, (2,) * length), (0.0,) * length)
        episodes.append(Episode((reply,), Reward(reward, parts=parts[number] if parts else {})))
    return Group(question("Why?"), prompt, tuple(episodes))


def advantages_of(rewards, estimator):
    return ESTIMATORS[estimator](group_of(rewards))


def objective(settings, mean_weight=1.0):
    return whole_loss(built_in("loss", settings).function, settings, mean_weight)
