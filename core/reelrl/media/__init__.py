"""From bytes to upright RGB pixels with true timestamps."""

from reelrl.media.load import load_media

__all__ = ["load_media"]
