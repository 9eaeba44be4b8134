"""Decode selected frames of a video by seeking to the keyframes that they depend on."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby, pairwise

import av
import numpy as np

from reelrl.media.container import VideoTrack
from reelrl.media.timeline import Timeline

_TIMED_FORMATS = {"mp4", "matroska", "mpegts", "flv", "ivf", "nut"}  # these store each frame's presentation time


class SeekUnreliable(Exception):
    """The packets don't match the decoded frames, so the video must be decoded from its start."""


@dataclass(frozen=True)
class KeyframeRun:
    """A KeyframeRun lists the wanted frames that are decoded from one keyframe, as presentation timestamps."""

    keyframe: int
    wanted: list[int]


@dataclass(frozen=True)
class PacketIndex:
    """A PacketIndex holds the presentation timestamps of frames and keyframes, in the stream's time base.

    They are read from the packets, because an MP4's own index has only decoding timestamps.
    """

    frames: list[int]
    keyframes: list[int]
    timeline: Timeline

    def runs(self, indices: list[int]) -> list[KeyframeRun]:
        """Group the frames at these indices by the keyframe that precedes them."""
        timestamps = (self.frames[i] for i in indices)
        grouped = groupby(timestamps, lambda stamp: self.keyframes[bisect_right(self.keyframes, stamp) - 1])
        return [KeyframeRun(keyframe, list(wanted)) for keyframe, wanted in grouped]


def read_index(track: VideoTrack) -> PacketIndex:
    """Index a track's packets without decoding them. Raise SeekUnreliable if their timestamps can't be trusted."""
    formats = track.container.format.name.split(",")
    if not _TIMED_FORMATS.intersection(formats) and (formats != ["avi"] or track.decoder.has_b_frames):
        raise SeekUnreliable
    durations: dict[int, int] = {}
    keyframes = []
    for packet in track.packets():
        if packet.pts is None or packet.pts in durations or packet.is_corrupt:
            raise SeekUnreliable
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        elif not keyframes:
            raise SeekUnreliable
        # An edit list hides some frames, and those due before the first keyframe have nothing to refer to.
        if not packet.is_discard and packet.pts >= keyframes[0]:
            durations[packet.pts] = packet.duration or 0
    if not durations or track.has_lost_packets() or any(later <= earlier for earlier, later in pairwise(keyframes)):
        raise SeekUnreliable
    frames = sorted(durations)
    last_s = durations[frames[-1]] * track.time_base_s or track.frame_interval_s
    return PacketIndex(frames, keyframes, Timeline.of((np.array(frames) - frames[0]) * track.time_base_s, last_s))


def decode_run(track: VideoTrack, run: KeyframeRun) -> Iterator[av.VideoFrame]:
    """Seek to a run's keyframe, and yield its wanted frames."""
    wanted, pending = set(run.wanted), run.wanted[::-1]
    # Only H.264 is sure of this: in HEVC, a frame marked as no reference may be one for a higher temporal layer.
    may_skip = track.decoder.name == "h264"
    for packet in chain(_packets(track, run), [None]):
        if may_skip and packet is not None:
            track.decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        for frame in track.decode(packet):
            if frame.is_corrupt:
                raise SeekUnreliable
            if pending and frame.pts == pending[-1]:
                pending.pop()
                yield frame
    if pending:
        raise SeekUnreliable


def _packets(track: VideoTrack, run: KeyframeRun) -> Iterator[av.Packet]:
    """Yield the packets from the run's keyframe up to the last one that holds a wanted frame."""
    unsent = set(run.wanted)
    for packet in _from_keyframe(track, run.keyframe):
        yield packet
        unsent -= {packet.pts}
        if not unsent:
            return


def _from_keyframe(track: VideoTrack, keyframe: int) -> Iterator[av.Packet]:
    """Return the packets from a keyframe on. Some containers seek by decoding time and overshoot, so retry earlier."""
    for back_s in (0, 1, 10, 1e6):
        track.container.seek(keyframe - round(back_s / track.time_base_s), stream=track.stream)
        track.decoder.flush_buffers()
        packets = track.packets()
        first = next((p for p in packets if p.is_keyframe and p.pts is not None and p.pts >= keyframe), None)
        if first is not None and first.pts == keyframe:
            return chain([first], packets)
    raise SeekUnreliable
