"""Score replies, routed by data source."""

from reelrl.rewards.scorer import Scorer

__all__ = ["Scorer"]
