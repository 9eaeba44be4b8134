"""These are the built-in policy losses, for a user's own to call. docs/methods.md has their formulas."""

from reelrl.algo.losses import cispo, clipped, gmpo, gpg, gspo, gspo_token, sapo

__all__ = ["cispo", "clipped", "gmpo", "gpg", "gspo", "gspo_token", "sapo"]
