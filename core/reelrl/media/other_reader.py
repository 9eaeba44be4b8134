"""Sample a video with decord, which has a build of FFmpeg of its own, and so other faults than PyAV."""

import io
from importlib import import_module
from pathlib import Path

from PIL import Image

from reelrl.config.schema import VideoSettings
from reelrl.errors import brief
from reelrl.media.frame import Fit
from reelrl.media.geometry import check_size, resize
from reelrl.media.source import REMEDY, Source, Undecodable, name_of, read_head
from reelrl.media.timeline import Timeline
from reelrl.media.video import Timed
from reelrl.types import MediaOptions
from reelrl.workers import heartbeat


def read_with_decord(source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings) -> Timed:
    name = name_of(source, "video")
    head = read_head(source, name)
    # It has no switch against following playlists, so it gets only what is plainly a video.
    if head[4:8] != b"ftyp" and not head.startswith(b"\x1a\x45\xdf\xa3"):
        raise Undecodable(f"{name} is neither MP4 nor Matroska; {REMEDY}")
    try:
        decord = import_module("decord")
    except ImportError as error:
        raise Undecodable("decord is not installed; run `pip install decord`") from error
    try:
        file = str(source.absolute()) if isinstance(source, Path) else io.BytesIO(source)
        reader = decord.VideoReader(
            file, num_threads=1, fault_tol=0
        )  # or it repeats a frame for one that it can't read
        spans = reader.get_frame_timestamp(range(len(reader))).astype(float)
        timeline = Timeline.of(spans[:, 0], spans[-1, 1] - spans[-1, 0])
        timed = []
        for index in timeline.choose(options, settings, name):
            heartbeat()
            image = Image.fromarray(reader[index].asnumpy())
            check_size(image.size, settings.limit_pixels, name, "video")
            timed.append((timeline.times[index], resize(image, fit(image.size))))
        return timed
    except (
        RuntimeError,
        AssertionError,
        StopIteration,
        decord._ffi.base.DECORDError,
        decord._ffi.base.DECORDLimitReachedError,
    ) as error:
        raise Undecodable(f"{name} can't be decoded ({brief(error)}); {REMEDY}") from error
