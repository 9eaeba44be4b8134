"""Decode a video from start to end, without trusting its container's metadata."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import av
import numpy as np

from reelrl.errors import InputError
from reelrl.media.container import VideoTrack
from reelrl.media.frame import displayed_size
from reelrl.media.geometry import Size
from reelrl.media.source import REMEDY, DecodeError
from reelrl.media.timeline import Timeline

TRUNCATED = "cut short"
LOST_PACKETS = "some frames that its index lists are missing"
Decode = Callable[[VideoTrack], Iterator[av.VideoFrame | None]]


@dataclass(frozen=True)
class Scan:
    """A Scan holds what a full decoding pass found: frame times, size, codec and any damage."""

    timeline: Timeline
    size: Size  # of the first frame, as displayed
    codec: str
    damage: str | None


def decode_all(track: VideoTrack, skips_corrupt: bool = False) -> Iterator[av.VideoFrame | None]:
    """Yield each frame in presentation order, and None for each decoding error."""
    joinable = track.container.format.name == "mpegts"  # its packet counter also breaks where two files were joined
    try:
        for packet in chain(track.packets(), [None]):
            if packet is not None and packet.is_corrupt and not joinable:
                yield None
                if skips_corrupt:
                    continue
            try:
                yield from (None if frame.is_corrupt else frame for frame in track.decode(packet))
            except av.FFmpegError:
                yield None
    except av.FFmpegError:  # the container is unreadable from here on
        yield None


def decode_intact(track: VideoTrack) -> Iterator[av.VideoFrame | None]:
    """Work like `decode_all`, but also yield None for frames that depend on a damaged one, up to the next keyframe."""
    track.decoder.options |= {"err_detect": "explode"}
    is_intact = True
    for frame in decode_all(track, skips_corrupt=True):
        is_intact = frame is not None and (is_intact or bool(frame.key_frame))
        yield frame if is_intact else None


def scan_track(track: VideoTrack, per_frame_timeout: bool = False, decode: Decode = decode_all) -> Scan:
    """Decode a whole track. With `per_frame_timeout`, the deadline restarts at each frame."""
    track.decoder.options |= {"skip_loop_filter": "all"}  # a scan does not use the pixels
    timestamps: list[int | None] = []
    size, last_s, errors, starts_late = None, 0.0, 0, False
    for frame in decode(track):
        if frame is None:
            errors += 1
            continue
        starts_late = starts_late or bool(errors and not timestamps)
        size = size or displayed_size(frame, track.pixel_aspect)
        timestamps.append(frame.pts)
        last_s = frame.duration * track.time_base_s
        if per_frame_timeout:
            track.deadline.renew()
    if size is None:
        if errors and not track.stream.width:  # FFmpeg forgets a size that its guard refuses
            raise InputError(f"{track.name} has frames of no size, or far over data.video.limit_pixels; {REMEDY}")
        raise DecodeError(f"{track.name} has no frame that decodes; {REMEDY}")
    has_lost, start = track.has_lost_packets(), track.stream.start_time or 0
    if has_lost:
        start = min(start, *(entry.timestamp for entry in track.stream.index_entries[:1]))
    # The frames that remain keep their times.
    lost_s = max(0.0, ((timestamps[0] or 0) - start) * track.time_base_s) if starts_late or has_lost else 0.0
    timeline = Timeline.of(_times(timestamps, track), last_s if last_s > 0 else track.frame_interval_s).shifted(lost_s)
    damage = (
        TRUNCATED if track.truncated else LOST_PACKETS if has_lost else "some frames don't decode" if errors else None
    )
    return Scan(timeline, size, track.decoder.codec.canonical_name, damage)


def _times(timestamps: Sequence[int | None], track: VideoTrack) -> np.ndarray:
    """Convert timestamps to seconds. Where one is missing or goes backwards, assume the nominal frame rate."""
    if track.container.format.name == "avi" and None not in timestamps:  # it numbers frames in decoding order
        timestamps = sorted(stamp or 0 for stamp in timestamps)
    time_base_s, frame_interval_s = track.time_base_s, track.frame_interval_s
    steps = [
        frame_interval_s if a is None or b is None or b <= a else (b - a) * time_base_s for a, b in pairwise(timestamps)
    ]
    return np.cumsum([0.0, *steps])
