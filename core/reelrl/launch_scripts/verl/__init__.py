"""Translate verl's keys into reelrl settings."""
