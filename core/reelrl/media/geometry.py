"""Compute and apply image sizes: pixel limits, pixel budgets, aspect ratios and padding."""

import math

from PIL import Image

from reelrl.errors import InputError

Size = tuple[int, int]  # width, height
BACKGROUND = "white"
MAX_ASPECT = 100  # Qwen refuses over 200, which leaves room for rounding in later resizes
MAX_PIXEL_ASPECT = 8  # beyond this the tag is a mistake


def check_size(size: Size, limit_pixels: int, name: str, kind: str) -> None:
    """Raise InputError if a size exceeds `data.<kind>.limit_pixels`."""
    if size[0] * size[1] > limit_pixels:
        raise InputError(f"{name} is {size[0]}x{size[1]}; shrink it, or raise data.{kind}.limit_pixels")


def square_pixels(size: Size, pixel_aspect: float) -> Size:
    """Return the displayed size of an image whose pixels are `pixel_aspect` times as wide as they are high."""
    if not 1 / MAX_PIXEL_ASPECT <= pixel_aspect <= MAX_PIXEL_ASPECT:
        return size
    return max(1, round(size[0] * pixel_aspect)), size[1]


def within(size: Size, max_pixels: int) -> Size:
    """Scale a size down to at most `max_pixels`, keeping its aspect ratio."""
    scale = min(1, math.sqrt(max_pixels / (size[0] * size[1])))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def padded(size: Size) -> Size:
    """Return the size with its shorter side extended, if needed, to an aspect ratio that every model accepts."""
    least = math.ceil(max(size) / MAX_ASPECT)
    return max(size[0], least), max(size[1], least)


def resize(image: Image.Image, size: Size) -> Image.Image:
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC, reducing_gap=4)


def shrink(image: Image.Image, max_pixels: int) -> Image.Image:
    """Scale an image down to at most `max_pixels`, keeping its aspect ratio."""
    return resize(image, within(image.size, max_pixels))


def letterbox(image: Image.Image, size: Size) -> Image.Image:
    """Scale an image to fit `size`, keeping its aspect ratio, and centre it on a white canvas."""
    scale = min(size[0] / image.width, size[1] / image.height)
    width, height = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    if size[0] - width <= 1 and size[1] - height <= 1:  # the same shape, but for rounding
        return resize(image, size)
    canvas = Image.new("RGB", size, BACKGROUND)
    canvas.paste(resize(image, (width, height)), ((size[0] - width) // 2, (size[1] - height) // 2))
    return canvas


def on_background(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """Composite an image onto white, using `alpha` as the mask."""
    canvas = Image.new("RGB", image.size, BACKGROUND)
    canvas.paste(image, mask=alpha)
    return canvas
