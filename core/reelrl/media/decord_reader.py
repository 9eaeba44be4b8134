"""Sample a video with decord. It bundles its own FFmpeg build, so it can succeed where PyAV fails."""

import io
from importlib import import_module
from pathlib import Path

from PIL import Image

from reelrl.config.schema import VideoSettings
from reelrl.errors import brief
from reelrl.media.frame import Fit, fitted
from reelrl.media.geometry import check_size
from reelrl.media.source import REMEDY, DecodeError, Source, name_of, read_head
from reelrl.media.timeline import Timeline
from reelrl.media.video import TimedFrames
from reelrl.types import MediaOptions
from reelrl.workers import heartbeat


def read_with_decord(source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings) -> TimedFrames:
    """Return the requested frames of an MP4 or Matroska file, with their timestamps."""
    name = name_of(source, "video")
    head = read_head(source, name)
    # decord can't be told not to follow playlists, so it only gets files that are clearly videos.
    if head[4:8] != b"ftyp" and not head.startswith(b"\x1a\x45\xdf\xa3"):
        raise DecodeError(f"{name} is neither MP4 nor Matroska; {REMEDY}")
    try:
        decord = import_module("decord")
    except ImportError as error:
        raise DecodeError("decord is not installed; run `pip install decord`") from error
    try:
        file = str(source.absolute()) if isinstance(source, Path) else io.BytesIO(source)
        # Without fault_tol=0, decord substitutes a nearby frame for one that it can't read.
        reader = decord.VideoReader(file, num_threads=1, fault_tol=0)
        spans = reader.get_frame_timestamp(range(len(reader))).astype(float)
        timeline = Timeline.of(spans[:, 0], spans[-1, 1] - spans[-1, 0])
        timed = []
        for index in timeline.choose(options, settings, name):
            heartbeat()
            image = Image.fromarray(reader[index].asnumpy())
            check_size(image.size, settings.limit_pixels, name, "video")
            timed.append((timeline.times[index], fitted(image, fit)))
        return timed
    except (
        RuntimeError,
        AssertionError,
        StopIteration,
        decord._ffi.base.DECORDError,
        decord._ffi.base.DECORDLimitReachedError,
    ) as error:
        raise DecodeError(f"{name} can't be decoded ({brief(error)}); {REMEDY}") from error
