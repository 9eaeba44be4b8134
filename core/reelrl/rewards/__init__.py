"""Score replies with the reward functions that are configured for each data source."""

from reelrl.rewards.extraction import Response
from reelrl.rewards.scorer import Scorer

__all__ = ["Response", "Scorer"]
