"""Decode a video from start to end, trusting nothing that its container claims."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import av
import numpy as np

from reelrl.errors import InputError
from reelrl.media.container import Track
from reelrl.media.frame import displayed_size
from reelrl.media.geometry import Size
from reelrl.media.source import REMEDY
from reelrl.media.timeline import Timeline

CUT_SHORT = "cut short"


@dataclass(frozen=True)
class Scan:
    timeline: Timeline
    size: Size  # of the first frame, as displayed
    codec: str
    damage: str | None


def decode_all(track: Track) -> Iterator[av.VideoFrame | None]:
    """Each frame in order of display, and None for each sign of damage."""
    joinable = track.container.format.name == "mpegts"  # its packet counter also breaks where two files were joined
    try:
        for packet in chain(track.packets(), [None]):
            if packet is not None and packet.is_corrupt and not joinable:
                yield None
            try:
                yield from (None if frame.is_corrupt else frame for frame in track.decode(packet))
            except av.FFmpegError:
                yield None
    except av.FFmpegError:  # the container is unreadable from here on
        yield None


def scan_track(track: Track, patient: bool = False) -> Scan:
    """A patient scan starts its time limit again at each frame."""
    track.decoder.options |= {"skip_loop_filter": "all"}  # it only smooths pixels, and none is looked at
    stamps, size, last_s, faults = [], None, 0.0, 0
    for frame in decode_all(track):
        if frame is None:
            faults += 1
            continue
        size = size or displayed_size(frame, track.pixel_aspect)
        stamps.append(frame.pts)
        last_s = frame.duration * track.tick_s
        if patient:
            track.deadline.renew()
    if size is None:
        if faults and not track.stream.width:  # FFmpeg forgets a size that its guard refuses
            raise InputError(f"{track.name} has frames of no size, or far over data.video.limit_pixels; {REMEDY}")
        raise InputError(f"{track.name} has no frame that decodes; {REMEDY}")
    timeline = Timeline.of(_times(stamps, track), last_s if last_s > 0 else track.period_s)
    damage = CUT_SHORT if track.cut_short else "some frames don't decode" if faults else None
    return Scan(timeline, size, track.decoder.codec.canonical_name, damage)


def _times(stamps: Sequence[int | None], track: Track) -> np.ndarray:
    """Where a stamp is missing or the clock starts again, a frame follows the last at the nominal rate."""
    if track.container.format.name == "avi" and None not in stamps:  # it numbers frames in decoding order
        stamps = sorted(stamp or 0 for stamp in stamps)
    tick_s, period_s = track.tick_s, track.period_s
    steps = [period_s if a is None or b is None or b <= a else (b - a) * tick_s for a, b in pairwise(stamps)]
    return np.cumsum([0.0, *steps])
