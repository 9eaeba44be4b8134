"""Decode a video from start to end, trusting nothing that its container claims."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import av
import numpy as np

from reelrl.errors import InputError
from reelrl.media.container import Track
from reelrl.media.frame import displayed_size
from reelrl.media.geometry import Size
from reelrl.media.source import REMEDY, Undecodable
from reelrl.media.timeline import Timeline

CUT_SHORT = "cut short"
LOST = "some frames that its index lists are missing"
Decode = Callable[[Track], Iterator[av.VideoFrame | None]]


@dataclass(frozen=True)
class Scan:
    timeline: Timeline
    size: Size  # of the first frame, as displayed
    codec: str
    damage: str | None


def decode_all(track: Track, skips_corrupt: bool = False) -> Iterator[av.VideoFrame | None]:
    """Each frame in order of display, and None for each sign of damage."""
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


def decode_sound(track: Track) -> Iterator[av.VideoFrame | None]:
    """As `decode_all`, without the frames that build on a damaged one: a decoder paints over what they lack."""
    track.decoder.options |= {"err_detect": "explode"}
    is_sound = True
    for frame in decode_all(track, skips_corrupt=True):
        is_sound = frame is not None and (is_sound or bool(frame.key_frame))
        yield frame if is_sound else None


def scan_track(track: Track, patient: bool = False, decode: Decode = decode_all) -> Scan:
    """A patient scan starts its time limit again at each frame."""
    track.decoder.options |= {"skip_loop_filter": "all"}  # it only smooths pixels, and none is looked at
    stamps: list[int | None] = []
    size, last_s, faults, starts_late = None, 0.0, 0, False
    for frame in decode(track):
        if frame is None:
            faults += 1
            continue
        starts_late = starts_late or bool(faults and not stamps)
        size = size or displayed_size(frame, track.pixel_aspect)
        stamps.append(frame.pts)
        last_s = frame.duration * track.tick_s
        if patient:
            track.deadline.renew()
    if size is None:
        if faults and not track.stream.width:  # FFmpeg forgets a size that its guard refuses
            raise InputError(f"{track.name} has frames of no size, or far over data.video.limit_pixels; {REMEDY}")
        raise Undecodable(f"{track.name} has no frame that decodes; {REMEDY}")
    has_lost, start = track.has_lost_packets(), track.stream.start_time or 0
    if has_lost:
        start = min(start, *(entry.timestamp for entry in track.stream.index_entries[:1]))
    # The frames that remain keep their times.
    lost_s = max(0.0, ((stamps[0] or 0) - start) * track.tick_s) if starts_late or has_lost else 0.0
    timeline = Timeline.of(_times(stamps, track), last_s if last_s > 0 else track.period_s).later(lost_s)
    damage = CUT_SHORT if track.cut_short else LOST if has_lost else "some frames don't decode" if faults else None
    return Scan(timeline, size, track.decoder.codec.canonical_name, damage)


def _times(stamps: Sequence[int | None], track: Track) -> np.ndarray:
    """Where a stamp is missing or the clock starts again, a frame follows the last at the nominal rate."""
    if track.container.format.name == "avi" and None not in stamps:  # it numbers frames in decoding order
        stamps = sorted(stamp or 0 for stamp in stamps)
    tick_s, period_s = track.tick_s, track.period_s
    steps = [period_s if a is None or b is None or b <= a else (b - a) * tick_s for a, b in pairwise(stamps)]
    return np.cumsum([0.0, *steps])
