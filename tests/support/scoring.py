"""Score one reply through a Scorer that asks math-verify in this process."""

from reelrl.config.schema import RewardSettings
from reelrl.rewards import Response, Scorer
from reelrl.rewards.values import math_verify_equal
from samples import question


class LocalScorer(Scorer):
    def _ask_math_verify(self, truth, answer):
        return math_verify_equal(truth, answer)


def reward_of(reply, truth, rule="auto", prompt="?", **extra):
    scorer = LocalScorer(RewardSettings(routes={"*": rule}))
    try:
        response = reply if isinstance(reply, Response) else Response(reply)
        (reward,) = scorer.score([(question(prompt, answer=truth, **extra), response)])
    finally:
        scorer.close()
    assert reward.error is None
    return reward
