"""Read animated WebP as video through Pillow, since FFmpeg does not decode it."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageSequence

from reelrl.config.schema import VideoSettings
from reelrl.media.colour import to_rgb
from reelrl.media.container import Deadline
from reelrl.media.frame import Fit, fitted
from reelrl.media.image import open_image
from reelrl.media.scan import Scan
from reelrl.media.source import Source, name_of, read_head
from reelrl.media.timeline import Timeline

UNTIMED_MS = 100  # how long browsers show a frame that has no duration


def is_webp(source: Source) -> bool:
    head = read_head(source, name_of(source, "video"))
    return head[:4] + head[8:12] == b"RIFFWEBP"


def scan_webp(source: Source, settings: VideoSettings, deadline: Deadline, per_frame_timeout: bool = False) -> Scan:
    """Decode all frames to find their times. With `per_frame_timeout`, the deadline restarts at each frame."""
    seconds = []
    with open_image(source, settings.limit_pixels, "video") as image:
        for frame in ImageSequence.Iterator(image):
            deadline.check()
            frame.load()
            seconds.append((frame.info["duration"] or UNTIMED_MS) / 1000)
            if per_frame_timeout:
                deadline.renew()
        return Scan(Timeline.of(np.cumsum([0, *seconds[:-1]]), seconds[-1]), image.size, "webp", None)


def webp_frames(
    source: Source, indices: list[int], fit: Fit, settings: VideoSettings, deadline: Deadline
) -> Iterator[Image.Image]:
    """Yield the frames at these indices as sRGB images, at the size that `fit` chooses."""
    with open_image(source, settings.limit_pixels, "video") as image:
        for index in indices:
            deadline.check()
            image.seek(index)
            yield fitted(to_rgb(image), fit)
