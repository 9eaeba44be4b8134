"""Let a user's reward function call a built-in rule."""

from functools import cache
from typing import Any

from reelrl.config.schema import GroundingSettings, RewardSettings
from reelrl.rewards import grounding
from reelrl.rewards.extraction import Response, Turn
from reelrl.rewards.scorer import Scorer
from reelrl.types import Message, Question


def rule_score(
    reply: str | Turn,
    ground_truth: Any,
    extra_info: dict[str, Any] | None = None,
    *,
    rule: str = "auto",
    question: str = "",
) -> float:
    """Score a reply with a built-in rule, named as in `reward.routes`, or raise ValueError if that can't.

    Only a Turn tells whether the reply began inside a think block, or was cut off. `choice` reads the options
    from `extra_info`, or else from the `question`'s text.
    """
    asked = Question("", "", (Message("user", (question,)),), (), ground_truth, extra_info or {}, "rule_score")
    (reward,) = _scorer(rule, GroundingSettings(**grounding.current_row.settings)).score([(asked, Response.of(reply))])
    if reward.value is None:
        raise ValueError(reward.error)
    return reward.value


@cache
def _scorer(rule: str, units: GroundingSettings) -> Scorer:
    return Scorer(RewardSettings(routes={"*": {rule: 1.0}}, grounding=units, workers=1))
