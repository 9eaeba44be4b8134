"""Runs inside SGLang, in its environment, and so imports nothing of reelrl."""
