"""Advantages and losses, as pure functions. Shapes: B sequences, T tokens."""

from reelrl.algo.advantages import group_advantages
from reelrl.algo.losses import LossInputs, policy_loss, sequence_weights

__all__ = ["LossInputs", "group_advantages", "policy_loss", "sequence_weights"]
