"""Sample a video's frames: by seeking where its packets can be trusted, and otherwise from its start."""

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
from reelrl.media.container import Deadline, Track, open_track
from reelrl.media.frame import Fit, Screen
from reelrl.media.scan import CUT_SHORT, LOST, decode_all, decode_sound, scan_track
from reelrl.media.seek import Inexact, Run, decode_run, read_index
from reelrl.media.source import REMEDY, Damaged, Source, name_of
from reelrl.media.webp import is_webp, scan_webp, webp_frames
from reelrl.types import MediaOptions

Timed = list[tuple[float, Image.Image]]
MAX_THREADS = 16
THREADED_PIXELS = 2**16  # a smaller frame decodes faster than threads can share it out
PIXELS_IN_FLIGHT = 2**26  # over all threads, since each holds frames of its own


def read_frames(source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings) -> Timed:
    """The frames that the options and settings ask for, each as displayed, at the size that `fit` gives."""
    reader = _Reader(source, options, fit, settings)
    if is_webp(source):
        return reader.webp()
    return reader.by_seeking() or reader.from_start()


def read_in_order(source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings) -> Timed:
    """Without seeking, and on one thread."""
    return _Reader(source, options, fit, settings).from_start(is_threaded=False)


def read_what_exists(source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings) -> Timed:
    """As if the video had only its sound frames, each at its own time."""
    return _Reader(source, options, fit, settings).from_start(is_threaded=False, salvages=True)


class _Reader:
    def __init__(self, source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings) -> None:
        self.source, self.options, self.fit, self.settings = source, options, fit, settings
        self.deadline = Deadline(name_of(source, "video"), settings.timeout_s)

    def by_seeking(self) -> Timed | None:
        with open_track(self.source, self.settings, self.deadline) as track, suppress(Inexact, av.FFmpegError):
            if track.cut_short:
                raise Damaged(f"{track.name} is {CUT_SHORT}; {REMEDY}")
            index = read_index(track)
            chosen = index.timeline.choose(self.options, self.settings, track.name)
            images = self._decode_runs(track, index.runs(chosen))
            return [(index.timeline.times[i], images[index.frames[i]]) for i in chosen]
        return None

    def from_start(self, is_threaded: bool = True, salvages: bool = False) -> Timed:
        decode = decode_sound if salvages else decode_all
        with open_track(self.source, self.settings, self.deadline) as track:
            scan, threads = scan_track(track, decode=decode), _threads(track) if is_threaded else 1
            # An AVI's times come from counting its packets, so after a loss none can be trusted.
            salvages &= (scan.damage, track.container.format.name) != (LOST, "avi")
        if scan.damage and not salvages:
            raise Damaged(f"{track.name} is damaged: {scan.damage}; {REMEDY}")
        start, end = self.options.video_start or 0, self.options.video_end or math.inf
        if scan.damage and not any(start <= time <= end for time in scan.timeline.times):
            raise InputError(
                f"{track.name} is damaged ({scan.damage}), and has no frame left in the span asked for; {REMEDY}"
            )
        chosen = scan.timeline.choose(self.options, self.settings, track.name)
        wanted, timed = set(chosen), []
        with open_track(self.source, self.settings, self.deadline, threads) as track:
            screen = Screen(track.pixel_aspect, self.fit)
            for i, frame in enumerate(filter(None, decode(track))):
                if i in wanted:
                    timed.append((scan.timeline.times[i], screen.show(frame)))
                if i == chosen[-1]:
                    return timed
        raise InputError(f"{track.name} changed while it was read; try again")

    def webp(self) -> Timed:
        timeline = scan_webp(self.source, self.settings, self.deadline).timeline
        chosen = timeline.choose(self.options, self.settings, self.deadline.name)
        images = webp_frames(self.source, chosen, self.fit, self.settings, self.deadline)
        return [(timeline.times[i], image) for i, image in zip(chosen, images, strict=True)]

    def _decode_runs(self, track: Track, runs: list[Run]) -> dict[int | None, Image.Image]:
        """Runs are independent, so each worker takes whole ones. Cores that are left over go to its decoder."""
        threads = _threads(track)
        # With few runs, all go at once: a queue would leave the last one to a single core.
        workers = len(runs) if threads > 1 and len(runs) < 2 * threads else min(threads, len(runs))
        track.decoder.thread_count = threads_each = -(-threads // workers)
        queue, images = deque(runs), {}

        def work(track: Track) -> None:
            screen = Screen(track.pixel_aspect, self.fit)
            try:
                for run in _taken(queue):
                    images.update({frame.pts: screen.show(frame) for frame in decode_run(track, run)})
            except av.FFmpegError as error:
                raise Inexact from error
            finally:
                queue.clear()  # after a failure or Ctrl-C, the others need not go on

        def help_out() -> None:
            with open_track(self.source, self.settings, self.deadline, threads_each) as own:
                work(own)

        with ThreadPoolExecutor(workers) as pool:
            helpers = [pool.submit(help_out) for _ in range(workers - 1)]
            work(track)
            for helper in helpers:
                helper.result()
        return images


def _taken(queue: deque[Run]) -> Iterator[Run]:
    with suppress(IndexError):
        while True:
            yield queue.popleft()


def _threads(track: Track) -> int:
    pixels = track.stream.width * track.stream.height
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 1 if pixels < THREADED_PIXELS else max(1, min(cores, MAX_THREADS, PIXELS_IN_FLIGHT // pixels))
