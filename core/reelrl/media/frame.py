"""Convert a decoded video frame to the image that a player would show."""

from collections.abc import Callable

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from reelrl.media.geometry import Size, on_background, resize, square_pixels
from reelrl.media.hdr import exceeds_srgb, to_srgb

Fit = Callable[[Size], Size]  # maps a frame's displayed size to its target size
SOURCE_SIZE = "source_size"  # the key in an image's `info` of its displayed size before it was fitted
UNSPECIFIED_MATRIX = 2
SD_LINES = 576
_FORMATS = {(False, False): "rgb24", (False, True): "rgba", (True, False): "rgb48le", (True, True): "rgba64le"}
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def displayed_size(frame: av.VideoFrame, pixel_aspect: float) -> Size:
    """Return a frame's size after applying its pixel aspect ratio and rotation."""
    return _rotated_size(square_pixels((frame.width, frame.height), pixel_aspect), frame)


def fitted(image: Image.Image, fit: Fit) -> Image.Image:
    """Return a decoded frame at the size that `fit` chooses, with a note of the size that it had."""
    image.info[SOURCE_SIZE] = image.size
    return resize(image, fit(image.size))


class FrameConverter:
    """A FrameConverter converts and scales frames in one step, reusing FFmpeg's scaler. It is not thread-safe."""

    def __init__(self, pixel_aspect: float, fit: Fit) -> None:
        self.pixel_aspect, self.fit = pixel_aspect, fit
        self.reformatter = VideoReformatter()

    def convert(self, frame: av.VideoFrame) -> Image.Image:
        """Return a frame as an upright sRGB image, at the size that `fit` chooses."""
        displayed = displayed_size(frame, self.pixel_aspect)
        width, height = _rotated_size(self.fit(displayed), frame)
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        needs_mapping = exceeds_srgb(frame.color_trc, frame.color_primaries)
        # Players take an untagged HD picture for BT.709, and FFmpeg takes any for BT.601.
        untagged_hd = frame.colorspace == UNSPECIFIED_MATRIX and min(frame.width, frame.height) > SD_LINES
        rgb = self.reformatter.reformat(
            frame,
            width,
            height,
            _FORMATS[needs_mapping, has_alpha],
            src_colorspace=Colorspace.ITU709 if untagged_hd else None,
            interpolation=_SCALING,
            threads=1,
        )
        pixels = rgb.to_ndarray()
        image = Image.fromarray(to_srgb(pixels, frame.color_trc, frame.color_primaries) if needs_mapping else pixels)
        image = _upright(on_background(image, image) if has_alpha else image, rgb)
        image.info[SOURCE_SIZE] = displayed
        return image


def _rotated_size(size: Size, frame: av.VideoFrame) -> Size:
    return (size[1], size[0]) if round(frame.rotation / 90) % 2 else size


def _upright(image: Image.Image, frame: av.VideoFrame) -> Image.Image:
    """Apply the display matrix, rounded to a quarter turn. It maps (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5]
    if round(frame.rotation / 90) % 2:
        image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
    if a < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if d < 0 else image
