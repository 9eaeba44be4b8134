"""Translate EasyR1's keys into reelrl settings."""
