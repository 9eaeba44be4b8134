"""Decode a question's media, applying the data settings and the row's own options."""

import logging
import math
from dataclasses import replace
from functools import cache, partial

from PIL.Image import Image

from reelrl.config.schema import DataSettings, VideoSettings
from reelrl.errors import InputError, Unusable
from reelrl.media.download import download_media
from reelrl.media.edits import apply_edits
from reelrl.media.frame import SOURCE_SIZE, Fit, fitted
from reelrl.media.geometry import Size, check_size, letterbox, padded, resize, within
from reelrl.media.image import ORIENTATION, read_image
from reelrl.media.recovery import Recovery, sample_video
from reelrl.media.source import Source
from reelrl.media.timeline import Timeline, spread
from reelrl.media.video import TimedFrames
from reelrl.types import MediaOptions, MediaRef, Medium, Question

FRAME_LIST_FPS = 2.0  # what qwen-vl-utils assumes where a row gives no `sample_fps`
STRICT = Recovery()
log = logging.getLogger(__name__)


def load_media(question: Question, settings: DataSettings, recovery: Recovery = STRICT) -> list[Medium]:
    """Decode all of a question's images and videos, after downloading those that it names by URL.

    A bad row or file raises Unusable, so that the row is skipped, or a plain InputError if `data.bad_media` is `stop`.
    """
    try:
        if question.problem:
            raise InputError(question.problem)
        download_media(question)
        return [
            apply_edits(r, _load_image(r, settings) if r.kind == "image" else _load_video(r, settings, recovery))
            for r in question.media
        ]
    except InputError as error:
        raise (InputError if settings.bad_media == "stop" else Unusable)(f"{question.origin}: {error}") from error


def load_clip(
    ref: MediaRef, start: float, end: float, frames: int, settings: DataSettings, recovery: Recovery = STRICT
) -> Medium:
    """Decode up to `frames` frames between `start` and `end` seconds. All times count as in the row's prompt."""
    offset = time_offset(ref, settings.video)
    options = replace(ref.options, video_start=start + offset, video_end=end + offset, nframes=frames, max_frames=None)
    settings = settings.model_copy(update={"video": settings.video.model_copy(update={"max_frames": frames})})
    return apply_edits(ref, _load_video(ref, settings, recovery, options))


def time_offset(ref: MediaRef, settings: VideoSettings) -> float:
    """Return the second of the file from which the model's times count. A list of frames is never cut."""
    is_cut = settings.timestamps == "from_cut" and not isinstance(ref.source, tuple)
    return max(0.0, ref.options.video_start or 0.0) if is_cut else 0.0


def image_medium(original: Image, min_pixels: int, max_pixels: int, requested: Size | None = None) -> Medium:
    """Wrap an image as a Medium, resizing it to `requested` if given, and padding an extreme aspect ratio."""
    image, coverage = resize(original, within(requested, max_pixels)) if requested else original, (1.0, 1.0)
    if (canvas := padded(image.size)) != image.size:  # within the budget, or a long strip would become a huge page
        coverage = image.width / canvas[0], image.height / canvas[1]
        image = letterbox(image, padded(within(canvas, max_pixels)))
    unresized = None if image is original else original
    return Medium("image", (image,), (), min(min_pixels, max_pixels), max_pixels, unresized, coverage)


def _load_image(ref: MediaRef, settings: DataSettings) -> Medium:
    assert not isinstance(ref.source, tuple)
    limits, options = settings.image, ref.options
    max_pixels = min(limits.max_pixels, options.max_pixels or limits.max_pixels)
    requested = _requested_size(ref, limits.limit_pixels)
    image = read_image(ref.source, limits.limit_pixels)
    orientation = image.info.pop(ORIENTATION)
    medium = image_medium(image, options.min_pixels or limits.min_pixels, max_pixels, requested)
    return replace(medium, exif_orientation=orientation)


def _load_video(ref: MediaRef, settings: DataSettings, recovery: Recovery, clip: MediaOptions | None = None) -> Medium:
    """Sample a video as its row asks, or with the options of a `clip`."""
    video, options, is_clip = settings.video, clip or ref.options, clip is not None
    max_pixels = min(video.max_pixels, options.max_pixels or video.max_pixels)
    fit, recovered = partial(_fit, _requested_size(ref, video.limit_pixels), max_pixels), None
    if isinstance(ref.source, tuple):
        timed = _read_frame_list(ref.source, options, fit, video, is_clip)
    else:
        timed, recovered = sample_video(ref.source, options, fit, video, recovery, is_clip)
    if options.total_pixels:  # qwen-vl-utils counts these over pairs of frames
        max_pixels = max(1, min(max_pixels, 2 * options.total_pixels // len(timed)))
    if offset := time_offset(ref, video):  # the frame that is on screen at the cut may have begun before it
        timed = [(max(0.0, round(time - offset, 6)), frame) for time, frame in timed]
    source_size = max((frame.info[SOURCE_SIZE] for _, frame in timed), key=math.prod)
    medium = frames_medium(timed, options.min_pixels or video.min_pixels, max_pixels)
    return replace(medium, recovered=recovered, original_size=source_size, time_offset=offset)


def _fit(requested: Size | None, max_pixels: int, size: Size) -> Size:
    return within(requested or size, max_pixels)


def frames_medium(timed: TimedFrames, min_pixels: int, max_pixels: int) -> Medium:
    """Wrap timestamped frames as a Medium, letterboxed to one size within `max_pixels`."""
    largest = max((frame.size for _, frame in timed), key=math.prod)
    page = padded(largest)
    canvas = padded(within(page, max_pixels))
    return Medium(
        "video",
        tuple(letterbox(frame, canvas) for _, frame in timed),
        tuple(time for time, _ in timed),
        min(max_pixels, min_pixels),
        max_pixels,
        coverage=(largest[0] / page[0], largest[1] / page[1]),
        original_size=largest,
    )


def _read_frame_list(
    sources: tuple[Source, ...], options: MediaOptions, fit: Fit, settings: VideoSettings, is_clip: bool
) -> TimedFrames:
    if not sources:
        raise InputError("a video's list of frames is empty; add frames or remove the row")
    rate = options.sample_fps or _assumed_rate()
    times = [i / rate for i in range(len(sources))]
    if is_clip:
        indices = Timeline.of(times, 1 / rate).choose(options, settings, "the list of frames")
    else:  # as in qwen-vl-utils, a row's own span and rate apply only to files
        indices = spread(times, min(len(times), settings.max_frames))
    frames = ((times[i], read_image(sources[i], settings.limit_pixels, "video")) for i in indices)
    return [(time, fitted(frame, fit)) for time, frame in frames]


@cache  # warn only once
def _assumed_rate() -> float:
    log.warning(f"a video's list of frames has no sample_fps, so {FRAME_LIST_FPS:g} fps is assumed for all such lists")
    return FRAME_LIST_FPS


def _requested_size(ref: MediaRef, limit_pixels: int) -> Size | None:
    if not (ref.options.resized_width and ref.options.resized_height):
        return None
    size = ref.options.resized_width, ref.options.resized_height
    check_size(size, limit_pixels, "resized_width by resized_height", ref.kind)
    return size
