"""Find out in the first minute what would stop a run later."""

from reelrl.checks.preflight.runner import Check, preflight, require

__all__ = ["Check", "preflight", "require"]
