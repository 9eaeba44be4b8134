"""Decode images and videos to upright RGB pixels with accurate timestamps."""

from reelrl.media.load import load_media

__all__ = ["load_media"]
