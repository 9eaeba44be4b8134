"""Ranks, collectives and back ends, for any torch module."""
