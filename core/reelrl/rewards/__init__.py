"""Score replies with the reward functions that are configured for each data source."""

from reelrl.rewards.arguments import Sample
from reelrl.rewards.extraction import Response, Turn
from reelrl.rewards.scorer import Scorer

__all__ = ["Response", "Sample", "Scorer", "Turn"]
