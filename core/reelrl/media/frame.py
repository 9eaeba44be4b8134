"""Turn a decoded video frame into what a player shows."""

from collections.abc import Callable

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter
from PIL import Image

from reelrl.media.geometry import Size, on_background, square_pixels

Fit = Callable[[Size], Size]  # from a frame's displayed size to the size that is wanted
UNSPECIFIED_MATRIX = 2
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_WIDE_GAMUT = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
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
        # Players take an untagged HD picture for BT.709, and FFmpeg takes any for BT.601.
        untagged_hd = frame.colorspace == UNSPECIFIED_MATRIX and (frame.width >= 1280 or frame.height > 576)
        rgb = self.reformatter.reformat(
            frame,
            width,
            height,
            "rgba" if has_alpha else "rgb24",
            src_colorspace="ITU709" if untagged_hd else None,
            interpolation=_SCALING,
            threads=1,
        )
        image = Image.fromarray(rgb.to_ndarray())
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
