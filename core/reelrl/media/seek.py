"""Reach a few frames of a video by decoding only what they depend on."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby, pairwise

import av
import numpy as np

from reelrl.media.container import Track
from reelrl.media.timeline import Timeline

_TIMED_FORMATS = {"mp4", "matroska", "mpegts", "flv", "ivf", "nut"}  # these store each frame's presentation time


class Inexact(Exception):
    """The packets do not tell the truth about the frames, so that the video has to be decoded from its start."""


@dataclass(frozen=True)
class Run:
    """Wanted frames that are decoded from the same keyframe. All are presentation stamps."""

    keyframe: int
    wanted: list[int]


@dataclass(frozen=True)
class Index:
    """Stamps in the stream's time base. They come from the packets: an MP4's own index has only decoding times."""

    frames: list[int]
    keyframes: list[int]
    timeline: Timeline

    def runs(self, indices: list[int]) -> list[Run]:
        stamps = (self.frames[i] for i in indices)
        grouped = groupby(stamps, lambda stamp: self.keyframes[bisect_right(self.keyframes, stamp) - 1])
        return [Run(keyframe, list(wanted)) for keyframe, wanted in grouped]


def read_index(track: Track) -> Index:
    formats = track.container.format.name.split(",")
    if not _TIMED_FORMATS.intersection(formats) and (formats != ["avi"] or track.decoder.has_b_frames):
        raise Inexact
    durations: dict[int, int] = {}
    keyframes = []
    for packet in track.packets():
        if packet.pts is None or packet.pts in durations or packet.is_corrupt:
            raise Inexact
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        elif not keyframes:
            raise Inexact
        # An edit list hides some frames, and those due before the first keyframe have nothing to refer to.
        if not packet.is_discard and packet.pts >= keyframes[0]:
            durations[packet.pts] = packet.duration or 0
    if not durations or track.has_lost_packets() or any(later <= earlier for earlier, later in pairwise(keyframes)):
        raise Inexact
    frames = sorted(durations)
    last_s = durations[frames[-1]] * track.tick_s or track.period_s
    return Index(frames, keyframes, Timeline.of((np.array(frames) - frames[0]) * track.tick_s, last_s))


def decode_run(track: Track, run: Run) -> Iterator[av.VideoFrame]:
    wanted, due = set(run.wanted), run.wanted[::-1]
    # Only H.264 is sure of this: in HEVC, a frame marked as no reference may be one for a higher temporal layer.
    may_skip = track.decoder.name == "h264"
    for packet in chain(_packets(track, run), [None]):
        if may_skip and packet is not None:
            track.decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        for frame in track.decode(packet):
            if frame.is_corrupt:
                raise Inexact
            if due and frame.pts == due[-1]:
                due.pop()
                yield frame
    if due:
        raise Inexact


def _packets(track: Track, run: Run) -> Iterator[av.Packet]:
    """From the run's keyframe to the last packet that holds a wanted frame."""
    unsent = set(run.wanted)
    for packet in _from_keyframe(track, run.keyframe):
        yield packet
        unsent -= {packet.pts}
        if not unsent:
            return


def _from_keyframe(track: Track, keyframe: int) -> Iterator[av.Packet]:
    """Some containers seek by decoding time and land late, so back off."""
    for back_s in (0, 1, 10, 1e6):
        track.container.seek(keyframe - round(back_s / track.tick_s), stream=track.stream)
        track.decoder.flush_buffers()
        packets = track.packets()
        first = next((p for p in packets if p.is_keyframe and p.pts is not None and p.pts >= keyframe), None)
        if first is not None and first.pts == keyframe:
            return chain([first], packets)
    raise Inexact
