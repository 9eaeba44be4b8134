"""Turn a decoded video frame into what a player shows."""

from collections.abc import Callable

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from reelrl.media.geometry import Size, on_background, square_pixels
from reelrl.media.hdr import exceeds_srgb, to_srgb

Fit = Callable[[Size], Size]  # from a frame's displayed size to the size that is wanted
UNSPECIFIED_MATRIX = 2
SD_LINES = 576
_FORMATS = {(False, False): "rgb24", (False, True): "rgba", (True, False): "rgb48le", (True, True): "rgba64le"}
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def displayed_size(frame: av.VideoFrame, pixel_aspect: float) -> Size:
    return _turned(square_pixels((frame.width, frame.height), pixel_aspect), frame)


class Screen:
    """Converts and scales in one step, and keeps FFmpeg's tables from one frame to the next. For one thread."""

    def __init__(self, pixel_aspect: float, fit: Fit) -> None:
        self.pixel_aspect, self.fit = pixel_aspect, fit
        self.reformatter = VideoReformatter()

    def show(self, frame: av.VideoFrame) -> Image.Image:
        width, height = _turned(self.fit(displayed_size(frame, self.pixel_aspect)), frame)
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        deep = exceeds_srgb(frame.color_trc, frame.color_primaries)
        # Players take an untagged HD picture for BT.709, and FFmpeg takes any for BT.601.
        untagged_hd = frame.colorspace == UNSPECIFIED_MATRIX and min(frame.width, frame.height) > SD_LINES
        rgb = self.reformatter.reformat(
            frame,
            width,
            height,
            _FORMATS[deep, has_alpha],
            src_colorspace=Colorspace.ITU709 if untagged_hd else None,
            interpolation=_SCALING,
            threads=1,
        )
        pixels = rgb.to_ndarray()
        image = Image.fromarray(to_srgb(pixels, frame.color_trc, frame.color_primaries) if deep else pixels)
        return _upright(on_background(image, image) if has_alpha else image, rgb)


def _turned(size: Size, frame: av.VideoFrame) -> Size:
    return (size[1], size[0]) if round(frame.rotation / 90) % 2 else size


def _upright(image: Image.Image, frame: av.VideoFrame) -> Image.Image:
    """Apply the display matrix, to the nearest quarter turn: (x, y) goes to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5]
    if round(frame.rotation / 90) % 2:
        image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
    if a < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if d < 0 else image
