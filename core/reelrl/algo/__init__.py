"""Advantages and losses, as plain functions."""
