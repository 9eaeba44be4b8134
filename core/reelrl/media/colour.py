"""Convert an image in any Pillow mode to 8-bit sRGB on a white background."""

import io
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageCms, ImageFile
from PIL.ExifTags import Base

from reelrl.media.geometry import on_background

STRIP_PIXELS = 2**20
# Pillow brings a PNG's pixels to 8 bits, and leaves its transparent colour at the file's depth.
_KEY_TO_8_BITS: dict[str, Callable] = {
    "L;2": lambda key: key * 85,
    "L;4": lambda key: key * 17,
    "RGB;16B": lambda key: tuple(channel >> 8 for channel in key),
}


def to_rgb(image: Image.Image) -> Image.Image:
    """Return an sRGB copy of an image, without metadata. It is converted in strips to limit peak memory."""
    if isinstance(image, ImageFile.ImageFile) and image.format == "PNG" and image.tile and "transparency" in image.info:
        rescale = _KEY_TO_8_BITS.get(str(image.tile[0].args), lambda key: key)
        image.info["transparency"] = rescale(image.info["transparency"])
    image.load()
    levels = _levels(image) if image.mode[0] in "IF" else None
    profile = _profile_transform(image)
    rgb = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        strip = _to_8_bits(strip, *levels) if levels else strip
        alpha = None
        if strip.has_transparency_data:
            strip = strip.convert("RGBA")
            alpha = strip.getchannel("A")
        strip = profile.apply(strip.convert(profile.input_mode)) if profile else strip.convert("RGB")
        rgb.paste(on_background(strip, alpha) if alpha else strip, (0, top))
    return rgb


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    rows = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _levels(image: Image.Image) -> tuple[float, float]:
    """Return the black and white levels of a high-bit-depth grey image. Pillow's `convert` would clip it at 255."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        tags = getattr(image, "tag_v2", {})
        white = 2 ** tags.get(Base.BitsPerSample, (16,))[0] - 1
        return (white, 0) if tags.get(Base.PhotometricInterpretation) == 0 else (0, white)
    # 32-bit and float files declare no range: take a customary one that the values fill, or else their own.
    low = high = 0.0
    for _, strip in _strips(image):
        values = np.asarray(strip)
        values = values[np.isfinite(values)]
        low, high = min(low, float(values.min(initial=0))), max(high, float(values.max(initial=0)))
    if low == 0 and high <= 1:
        return 0, 1
    return low, next((white for white in (255, 65535) if low == 0 and white / 16 < high <= white), high)


def _to_8_bits(image: Image.Image, black: float, white: float) -> Image.Image:
    values = np.asarray(image, np.float64)
    grey = Image.fromarray((np.nan_to_num((values - black) / (white - black)).clip(0, 1) * 255).round().astype("u1"))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _profile_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the image's ICC profile to sRGB.

    Return None if the profile is missing, broken or meant for another mode, since viewers ignore those.
    """
    if not (content := image.info.get("icc_profile")) or image.mode == "LAB":
        return None
    mode = "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError, TypeError):
        return None
