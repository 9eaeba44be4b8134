"""Choose the frames to sample by presentation time, since index / fps is wrong for a variable frame rate."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reelrl.config.schema import VideoSettings
from reelrl.errors import InputError
from reelrl.types import MediaOptions


class OutsideVideo(InputError):
    """The requested time span lies outside the video. The file itself is fine."""

    duration: float


@dataclass(frozen=True)
class Timeline:
    """A Timeline holds the presentation time of each frame, and the video's duration."""

    times: list[float]  # seconds from the first frame, ascending
    duration: float

    @classmethod
    def of(cls, timestamps: Sequence[float] | np.ndarray, last_s: float) -> "Timeline":
        """Build a timeline from each frame's time in seconds, and the declared duration of the last frame."""
        times = np.round(np.asarray(timestamps) - timestamps[0], 6)
        shortest = np.diff(times).min() if len(times) > 1 else 0
        return cls(times.tolist(), round(float(times[-1] + max(last_s, shortest)), 6))

    def shifted(self, seconds: float) -> "Timeline":
        """Return the timeline shifted later by `seconds`."""
        return Timeline([round(time + seconds, 6) for time in self.times], round(self.duration + seconds, 6))

    def choose(self, options: MediaOptions, settings: VideoSettings, name: str) -> list[int]:
        """Return the indices of frames spaced evenly in time over the requested span, including its first and last."""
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
        in_span = self.times[first:stop]
        if not in_span:  # the span lies within one frame's time on screen
            return [max(0, first - 1)]
        duration = (
            (in_span[-1] - in_span[0]) * len(in_span) / max(1, len(in_span) - 1)
        )  # the last frame is on screen too
        by_rate = round(min(duration * (options.fps or settings.fps), len(in_span)))
        requested = options.nframes or max(by_rate, options.min_frames or settings.min_frames)
        count = min(requested, options.max_frames or len(in_span), settings.max_frames, len(in_span))
        if count == len(in_span):
            return list(range(first, stop))
        return sorted({first + i for i in spread(in_span, count)})


def spread(times: Sequence[float], count: int) -> list[int]:
    """Return the index of the nearest time for each of `count` evenly spaced points from the first time to the last."""
    known = np.asarray(times)
    return [int(np.abs(known - moment).argmin()) for moment in np.linspace(known[0], known[-1], count)]
