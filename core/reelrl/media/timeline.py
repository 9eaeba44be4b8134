"""When each frame is shown, and which frames to sample. Index / rate is wrong whenever the rate varies."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reelrl.config.schema import VideoSettings
from reelrl.errors import InputError
from reelrl.types import MediaOptions


class OutsideVideo(InputError):
    """The fault is the span's, and not the file's."""

    duration: float


@dataclass(frozen=True)
class Timeline:
    times: list[float]  # seconds from the first frame, rising
    duration: float

    @classmethod
    def of(cls, stamps: Sequence[float] | np.ndarray, last_s: float) -> "Timeline":
        """From each frame's time in seconds, and how long the file says that the last one stays."""
        times = np.round(np.asarray(stamps) - stamps[0], 6)
        shortest = np.diff(times).min() if len(times) > 1 else 0
        return cls(times.tolist(), round(float(times[-1] + max(last_s, shortest)), 6))

    def later(self, seconds: float) -> "Timeline":
        return Timeline([round(time + seconds, 6) for time in self.times], round(self.duration + seconds, 6))

    def choose(self, options: MediaOptions, settings: VideoSettings, name: str) -> list[int]:
        """Indices of frames spread evenly in time over the span asked for, its first and last frame included."""
        start, end = options.video_start or 0.0, self.duration if options.video_end is None else options.video_end
        if start >= self.duration or end < max(start, 0):
            until = "s on" if options.video_end is None else f"to {end:g} s"
            error = OutsideVideo(
                f"{name}, {self.duration:g} s long, has no frame from {start:g} {until}; "
                "correct video_start and video_end"
            )
            error.duration = self.duration
            raise error
        first, stop = bisect_left(self.times, round(start, 6)), bisect_right(self.times, round(end, 6))
        shown = self.times[first:stop]
        if not shown:  # the span lies within one frame's time on screen
            return [max(0, first - 1)]
        duration = (shown[-1] - shown[0]) * len(shown) / max(1, len(shown) - 1)  # the last frame is on screen too
        by_rate = round(min(duration * (options.fps or settings.fps), len(shown)))
        asked = options.nframes or max(by_rate, options.min_frames or settings.min_frames)
        count = min(asked, options.max_frames or len(shown), settings.max_frames, len(shown))
        if count == len(shown):
            return list(range(first, stop))
        return sorted({first + i for i in spread(shown, count)})


def spread(times: Sequence[float], count: int) -> list[int]:
    """For each of `count` evenly spaced moments from the first of `times` to the last, the nearest one's index."""
    known = np.asarray(times)
    return [int(np.abs(known - moment).argmin()) for moment in np.linspace(known[0], known[-1], count)]
