"""Sample a video's frames, by seeking if its packets can be trusted, and otherwise by decoding from the start."""

import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import av
from PIL import Image

from reelrl.config.schema import VideoSettings
from reelrl.errors import InputError
from reelrl.media.container import Deadline, VideoTrack, open_track
from reelrl.media.frame import Fit, FrameConverter
from reelrl.media.scan import LOST_PACKETS, TRUNCATED, decode_all, decode_intact, scan_track
from reelrl.media.seek import KeyframeRun, SeekUnreliable, decode_run, read_index
from reelrl.media.source import REMEDY, DamagedVideo, Source, name_of
from reelrl.media.webp import is_webp, scan_webp, webp_frames
from reelrl.types import MediaOptions

TimedFrames = list[tuple[float, Image.Image]]
MAX_THREADS = 16
THREADED_PIXELS = 2**16  # a smaller frame decodes faster than threads can share it out
PIXELS_IN_FLIGHT = 2**26  # over all threads, since each holds frames of its own


def read_frames(source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings) -> TimedFrames:
    """Return the requested frames with their timestamps, as displayed, at the size that `fit` chooses."""
    reader = _Reader(source, options, fit, settings)
    if is_webp(source):
        return reader.webp()
    return reader.by_seeking() or reader.from_start()


def read_sequentially(source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings) -> TimedFrames:
    """Return the requested frames by decoding sequentially on one thread, without seeking."""
    return _Reader(source, options, fit, settings).from_start(is_threaded=False)


def read_intact_frames(source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings) -> TimedFrames:
    """Sample from only the intact frames of a damaged video. Each frame keeps its original timestamp."""
    return _Reader(source, options, fit, settings).from_start(is_threaded=False, salvage=True)


class _Reader:
    def __init__(self, source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings) -> None:
        self.source, self.options, self.fit, self.settings = source, options, fit, settings
        self.deadline = Deadline(name_of(source, "video"), settings.timeout_s)

    def by_seeking(self) -> TimedFrames | None:
        """Return the frames by seeking, or None if the packets can't be trusted."""
        with open_track(self.source, self.settings, self.deadline) as track, suppress(SeekUnreliable, av.FFmpegError):
            if track.truncated:
                raise DamagedVideo(f"{track.name} is {TRUNCATED}; {REMEDY}")
            index = read_index(track)
            chosen = index.timeline.choose(self.options, self.settings, track.name)
            images = self._decode_runs(track, index.runs(chosen))
            return [(index.timeline.times[i], images[index.frames[i]]) for i in chosen]
        return None

    def from_start(self, is_threaded: bool = True, salvage: bool = False) -> TimedFrames:
        """Decode twice from the start: once for the times, then for the pixels. `salvage` skips damaged frames."""
        decode = decode_intact if salvage else decode_all
        with open_track(self.source, self.settings, self.deadline) as track:
            scan, threads = scan_track(track, decode=decode), _threads(track) if is_threaded else 1
            # An AVI's times come from counting its packets, so after a loss none can be trusted.
            salvage &= (scan.damage, track.container.format.name) != (LOST_PACKETS, "avi")
        if scan.damage and not salvage:
            raise DamagedVideo(f"{track.name} is damaged: {scan.damage}; {REMEDY}")
        start, end = self.options.video_start or 0, self.options.video_end or math.inf
        if scan.damage and not any(start <= time <= end for time in scan.timeline.times):
            raise InputError(
                f"{track.name} is damaged ({scan.damage}), and has no frame left in the span asked for; {REMEDY}"
            )
        chosen = scan.timeline.choose(self.options, self.settings, track.name)
        wanted, timed = set(chosen), []
        with open_track(self.source, self.settings, self.deadline, threads) as track:
            converter = FrameConverter(track.pixel_aspect, self.fit)
            for i, frame in enumerate(filter(None, decode(track))):
                if i in wanted:
                    timed.append((scan.timeline.times[i], converter.convert(frame)))
                if i == chosen[-1]:
                    return timed
        raise InputError(f"{track.name} changed while it was read; try again")

    def webp(self) -> TimedFrames:
        timeline = scan_webp(self.source, self.settings, self.deadline).timeline
        chosen = timeline.choose(self.options, self.settings, self.deadline.name)
        images = webp_frames(self.source, chosen, self.fit, self.settings, self.deadline)
        return [(timeline.times[i], image) for i, image in zip(chosen, images, strict=True)]

    def _decode_runs(self, track: VideoTrack, runs: list[KeyframeRun]) -> dict[int | None, Image.Image]:
        """Decode the independent runs on parallel threads. Any spare cores go to each thread's decoder."""
        threads = _threads(track)
        # With few runs, all go at once: a queue would leave the last one to a single core.
        workers = len(runs) if threads > 1 and len(runs) < 2 * threads else min(threads, len(runs))
        track.decoder.thread_count = threads_each = -(-threads // workers)
        queue, images = deque(runs), {}

        def work(track: VideoTrack) -> None:
            converter = FrameConverter(track.pixel_aspect, self.fit)
            try:
                for run in _drain(queue):
                    images.update({frame.pts: converter.convert(frame) for frame in decode_run(track, run)})
            except av.FFmpegError as error:
                raise SeekUnreliable from error
            finally:
                queue.clear()  # after a failure or Ctrl-C, the others need not go on

        def work_on_new_track() -> None:
            with open_track(self.source, self.settings, self.deadline, threads_each) as new_track:
                work(new_track)

        with ThreadPoolExecutor(workers) as pool:
            futures = [pool.submit(work_on_new_track) for _ in range(workers - 1)]
            work(track)
            for future in futures:
                future.result()
        return images


def _drain(queue: deque[KeyframeRun]) -> Iterator[KeyframeRun]:
    with suppress(IndexError):
        while True:
            yield queue.popleft()


def _threads(track: VideoTrack) -> int:
    pixels = track.stream.width * track.stream.height
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 1 if pixels < THREADED_PIXELS else max(1, min(cores, MAX_THREADS, PIXELS_IN_FLIGHT // pixels))
