"""Compressed gradient sync, and the activation method: codecs, anchor, lookahead and merger."""
