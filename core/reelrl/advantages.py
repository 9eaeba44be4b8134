"""These are the built-in advantages, for a user's own to call. docs/methods.md has their formulas."""

from reelrl.algo.advantages import (
    dr_grpo,
    gdpo,
    gpg,
    grpo,
    reinforce_plus_plus,
    reinforce_plus_plus_baseline,
    remax,
    rloo,
)

__all__ = ["dr_grpo", "gdpo", "gpg", "grpo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax", "rloo"]
