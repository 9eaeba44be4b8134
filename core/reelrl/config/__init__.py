"""Typed settings, and how files and arguments combine into them."""

from reelrl.config.load import experiment_changes, load_settings
from reelrl.config.schema import Settings

__all__ = ["Settings", "experiment_changes", "load_settings"]
