"""Sample a video's frames by presentation time. Index / rate is wrong whenever the rate varies."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from reelrl.config.schema import VideoSettings
from reelrl.errors import InputError, brief

REMEDY = "replace the file or remove the row"


@dataclass(frozen=True)
class _Index:
    """Presentation stamps, in the stream's time base, read from the packets without decoding them."""

    frames: list[int]
    keyframes: list[int]
    tick_s: float

    def seconds(self, stamp: int) -> float:
        return round((stamp - self.frames[0]) * self.tick_s, 6)

    def keyframe_before(self, stamp: int) -> int:
        return self.keyframes[max(0, bisect_right(self.keyframes, stamp) - 1)]


def spread(times: Sequence[float], count: int) -> list[int]:
    """For each of `count` evenly spaced moments from the first of `times` to the last, the nearest one's index."""
    known = np.asarray(times)
    return [int(np.abs(known - moment).argmin()) for moment in np.linspace(known[0], known[-1], count)]


def read_frames(
    path: Path, choose: Callable[[list[float]], list[int]], settings: VideoSettings
) -> Iterator[tuple[float, Image.Image]]:
    """The frames that `choose` picks, by rising index, from the times of all: each upright, with its time."""
    deadline = time.monotonic() + settings.timeout_s
    try:
        # An open file, not a name: FFmpeg would take `http:...` as an address, and follow a playlist to others.
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            stream = _video_stream(container, path, settings.limit_pixels)
            index = _index(container, stream, path)
            wanted = [index.frames[i] for i in choose([index.seconds(stamp) for stamp in index.frames])]
            for stamp, frame in _decode(container, stream, index, wanted, path):
                if time.monotonic() > deadline:
                    raise InputError(f"{path} took over {settings.timeout_s:g} s to decode; raise data.video.timeout_s")
                if frame is not None:
                    yield index.seconds(stamp), frame.to_image().rotate(frame.rotation, expand=True)
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path} can't be decoded ({error.strerror or brief(error)}); {REMEDY}") from error


def _video_stream(container: InputContainer, path: Path, limit_pixels: int) -> av.VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise InputError(f"{path} has no video stream that can be decoded; {REMEDY}")
    if stream.width * stream.height > limit_pixels:
        raise InputError(f"{path} is {stream.width}x{stream.height}; shrink it, or raise data.video.limit_pixels")
    return stream


def _index(container: InputContainer, stream: av.VideoStream, path: Path) -> _Index:
    frames, keyframes, packets = [], [], 0
    for packet in container.demux(stream):
        if not packet.size:
            continue
        if packet.pts is None:
            raise InputError(f"{path} has frames without presentation times; convert it to MP4")
        packets += 1
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        if not packet.is_discard:
            frames.append(packet.pts)
    if not frames or not keyframes or stream.time_base is None:
        raise InputError(f"{path} has no frames; {REMEDY}")
    if any(entry.pos + entry.size > path.stat().st_size for entry in stream.index_entries[-1:]):
        raise InputError(f"{path} is cut short after {packets} frames; {REMEDY}")
    return _Index(sorted(set(frames)), sorted(keyframes), float(stream.time_base))


def _decode(
    container: InputContainer, stream: av.VideoStream, index: _Index, wanted: list[int], path: Path
) -> Iterator[tuple[int, av.VideoFrame | None]]:
    """Each frame that had to be decoded: the wanted ones, and None for those on the way to them."""
    frames: Iterator[av.VideoFrame] = iter(())
    reached: int | None = None
    for stamp in wanted:
        keyframe = index.keyframe_before(stamp)
        if reached is None or keyframe > reached:
            frames = _decode_from(container, stream, index, keyframe)
        for frame in frames:
            reached = frame.pts
            if reached is not None and reached >= stamp:
                break
            yield stamp, None
        if reached != stamp:
            raise InputError(f"{path} is damaged: its frame at {index.seconds(stamp):.2f} s does not decode; {REMEDY}")
        yield stamp, frame


def _decode_from(
    container: InputContainer, stream: av.VideoStream, index: _Index, keyframe: int
) -> Iterator[av.VideoFrame]:
    """Frames from `keyframe` or earlier. Some containers seek by decoding time and land late, so back off."""
    for back_s in (0, 1, 10, 1e6):
        container.seek(keyframe - round(back_s / index.tick_s), stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first is not None and first.pts is not None and first.pts <= max(keyframe, index.frames[0]):
            yield first
            yield from frames
            return
