"""Measure a video by decoding all of it, without trusting its header."""

import math
from dataclasses import dataclass

from reelrl.config.schema import VideoSettings
from reelrl.errors import InputError
from reelrl.media import decoders
from reelrl.media.container import Deadline, open_track
from reelrl.media.scan import scan_track
from reelrl.media.source import REMEDY, Source, name_of
from reelrl.media.webp import is_webp, scan_webp
from reelrl.workers import CallFailed


@dataclass(frozen=True)
class VideoInfo:
    """A VideoInfo holds a video's measured properties, and a description of any damage."""

    duration: float  # seconds from the first frame to the end of the last
    fps: float  # frames / duration
    frames: int  # those that decode
    width: int  # as displayed
    height: int
    codec: str
    damage: str | None


def probe_video(path: Source, settings: VideoSettings) -> VideoInfo:
    """Decode a whole video on one core. This is thread-safe, and `timeout_s` limits the wait for each frame."""
    with decoders.worker_slots:
        outcome, _ = decoders.call(_probe, (path, settings), settings, math.inf, settings.timeout_s)
    if isinstance(outcome, CallFailed):
        raise InputError(f"{name_of(path, 'video')} can't be decoded ({outcome}); {REMEDY}")
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _probe(path: Source, settings: VideoSettings) -> VideoInfo:
    deadline = Deadline(name_of(path, "video"), settings.timeout_s)
    if is_webp(path):
        scan = scan_webp(path, settings, deadline, per_frame_timeout=True)
    else:
        with open_track(path, settings, deadline) as track:
            scan = scan_track(track, per_frame_timeout=True)
    frames, duration = len(scan.timeline.times), scan.timeline.duration
    return VideoInfo(duration, frames / duration, frames, *scan.size, scan.codec, scan.damage)
