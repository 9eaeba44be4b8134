"""This package defines the typed settings, and loads them from YAML files and command-line overrides."""

from reelrl.config.load import experiment_changes, load_settings, masked_settings
from reelrl.config.schema import Settings

__all__ = ["Settings", "experiment_changes", "load_settings", "masked_settings"]
