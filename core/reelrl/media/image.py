"""Decode one image as a viewer shows it."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from reelrl.errors import InputError, brief

# Pillow's own guard warns at 89 megapixels and can't be set for one call; `limit_pixels` takes its place.
Image.MAX_IMAGE_PIXELS = None


def read_image(source: Path | bytes, limit_pixels: int) -> Image.Image:
    name = source if isinstance(source, Path) else "the embedded image"
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as image:
            if image.width * image.height > limit_pixels:
                raise InputError(f"{name} is {image.width}x{image.height}; shrink it, or raise data.image.limit_pixels")
            return _to_rgb(ImageOps.exif_transpose(image))
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is not in a known image format; replace it or remove the row") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{name} can't be decoded ({brief(error)}); replace it or remove the row") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # `convert` would clip 16-bit values at 255 instead of scaling them
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = image.convert("RGB")
    rgb.info.clear()
    return rgb


def shrink(image: Image.Image, max_pixels: int) -> Image.Image:
    """The image within a pixel budget, in the same shape and never enlarged."""
    scale = math.sqrt(max_pixels / (image.width * image.height))
    if scale >= 1:
        return image
    size = (max(1, int(image.width * scale)), max(1, int(image.height * scale)))
    return image.resize(size, Image.Resampling.BICUBIC)
