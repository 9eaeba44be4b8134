"""Decode a question's media under the settings and the row's own options."""

import logging
from functools import cache

from PIL import Image

from reelrl.config.schema import DataSettings, VideoSettings
from reelrl.errors import InputError
from reelrl.media.image import read_image, shrink
from reelrl.media.video import read_frames, spread
from reelrl.types import MediaOptions, MediaRef, Medium, Question

FRAME_LIST_FPS = 2.0  # what qwen-vl-utils assumes where a row gives no `sample_fps`
log = logging.getLogger(__name__)


def load_media(question: Question, settings: DataSettings) -> list[Medium]:
    try:
        return [(_image if ref.kind == "image" else _video)(ref, settings) for ref in question.media]
    except InputError as error:
        raise InputError(f"{question.origin}: {error}") from error


def _image(ref: MediaRef, settings: DataSettings) -> Medium:
    assert not isinstance(ref.source, tuple)
    image = _resized(read_image(ref.source, settings.image.limit_pixels), ref.options)
    most = min(settings.image.max_pixels, ref.options.max_pixels or settings.image.max_pixels)
    return Medium("image", (image,), (), min(most, ref.options.min_pixels or settings.image.min_pixels), most)


def _video(ref: MediaRef, settings: DataSettings) -> Medium:
    video, options = settings.video, ref.options
    most = min(video.max_pixels, options.max_pixels or video.max_pixels)
    if isinstance(ref.source, tuple):
        rate = options.sample_fps or _assumed_rate()
        times = [i / rate for i in range(len(ref.source))]
        kept = spread(times, min(len(times), video.max_frames))
        timed = ((times[i], read_image(ref.source[i], video.limit_pixels)) for i in kept)
        decoded = [(time, shrink(_resized(frame, options), most)) for time, frame in timed]
    elif isinstance(ref.source, bytes):
        raise InputError("a video must be a file or a list of frames, not embedded bytes; save it beside the shard")
    else:
        frames = read_frames(ref.source, lambda times: _choose(times, options, video), video)
        decoded = [(time, shrink(_resized(frame, options), most)) for time, frame in frames]
    if options.total_pixels:  # qwen-vl-utils counts these over pairs of frames
        most = max(1, min(most, 2 * options.total_pixels // len(decoded)))
    size = shrink(decoded[0][1], most).size
    return Medium(
        "video",
        tuple(frame.resize(size, Image.Resampling.BICUBIC) for _, frame in decoded),
        tuple(time for time, _ in decoded),
        min(most, options.min_pixels or video.min_pixels),
        most,
    )


@cache  # so that it is said once
def _assumed_rate() -> float:
    log.warning(f"a video's list of frames has no sample_fps, so {FRAME_LIST_FPS:g} a second is assumed for all such")
    return FRAME_LIST_FPS


def _resized(image: Image.Image, options: MediaOptions) -> Image.Image:
    if options.resized_width and options.resized_height:
        return image.resize((options.resized_width, options.resized_height), Image.Resampling.BICUBIC)
    return image


def _choose(times: list[float], options: MediaOptions, settings: VideoSettings) -> list[int]:
    """Indices of frames spread evenly in time over the span asked for, its first and last frame included."""
    start, end = options.video_start or 0.0, times[-1] if options.video_end is None else options.video_end
    span = [i for i, time in enumerate(times) if start <= time <= end]
    if not span:
        raise InputError(
            f"the video, {times[-1]:g} s long, has no frame from {start:g} to {end:g} s; "
            "correct video_start and video_end"
        )
    shown = [times[i] for i in span]
    duration = (shown[-1] - shown[0]) * len(shown) / max(1, len(shown) - 1)  # the last frame is on screen too
    by_rate = max(round(duration * (options.fps or settings.fps)), options.min_frames or settings.min_frames)
    count = min(options.nframes or by_rate, options.max_frames or len(span), settings.max_frames, len(span))
    return sorted({span[i] for i in spread(shown, count)})
