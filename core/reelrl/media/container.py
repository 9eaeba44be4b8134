"""Open a video stream with FFmpeg, enforcing the size and time limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.codeccontext import VideoCodecContext

from reelrl.config.schema import VideoSettings
from reelrl.errors import InputError, brief
from reelrl.media.geometry import check_size
from reelrl.media.source import (
    REMEDY,
    DecodeError,
    Source,
    name_of,
    open_source,
    read_head,
    timeout_error,
    unreadable_error,
)
from reelrl.workers import heartbeat

CUE_TOLERANCE_S = 0.25
DEFAULT_FPS = 25  # FFmpeg's, for a stream that has neither times nor a rate
_TEXT_FORMATS = {"tty", "concat", "hls"}  # FFmpeg plays text files as animations, and follows playlists
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop WebM's transparency
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


class Deadline:
    """A Deadline limits the time spent on decoding one video."""

    def __init__(self, name: str, seconds: float) -> None:
        self.name, self.seconds = name, seconds
        self.renew()

    def renew(self) -> None:
        self.end = monotonic() + self.seconds

    def check(self) -> None:
        """Send the worker's heartbeat, and raise DecodeTimeout if the deadline has passed."""
        heartbeat()
        if monotonic() > self.end:
            raise timeout_error(self.name, self.seconds)


@dataclass(frozen=True)
class VideoTrack:
    """A VideoTrack is an open video stream with its decoder. It is not thread-safe."""

    name: str
    container: InputContainer
    stream: av.VideoStream
    decoder: VideoCodecContext
    limit_pixels: int
    deadline: Deadline
    truncated: bool
    timestamps: list[int] = field(default_factory=list)  # of the packets read so far

    @property
    def time_base_s(self) -> float:
        """Return the length of one timestamp unit, in seconds."""
        return float(self.stream.time_base or 0)

    @property
    def frame_interval_s(self) -> float:
        """Return the nominal time between frames, in seconds."""
        rates = self.stream.guessed_rate, self.decoder.framerate
        return 1 / float(next((rate for rate in rates if rate and 0 < rate <= 1000), DEFAULT_FPS))

    @property
    def pixel_aspect(self) -> float:
        return float(self.stream.sample_aspect_ratio or 1)

    def packets(self) -> Iterator[av.Packet]:
        """Yield packets from the next keyframe on, since a recording may start with frames that can't be decoded."""
        # If an MP4's index starts with a keyframe, a first packet that is none is damage, and must be seen.
        started = "mp4" in self.container.format.name and any(e.is_keyframe for e in self.stream.index_entries[:1])
        for packet in self.container.demux(self.stream):
            self.deadline.check()
            if packet.size:
                self.timestamps.append(packet.pts or 0)
            started = started or packet.is_keyframe
            if started and packet.size:
                yield packet

    def has_lost_packets(self) -> bool:
        """Return whether the index lists packets that a full pass did not see.

        Call this after reading all packets. The AVI and Matroska demuxers skip corrupt bytes silently.
        """
        if self.container.format.name == "avi":
            return len(self.timestamps) < sum(entry.size > 0 for entry in self.stream.index_entries)
        if "matroska" not in self.container.format.name or not self.timestamps:
            return False
        with suppress(av.FFmpegError):
            self.container.seek(max(self.timestamps), stream=self.stream)  # makes it read the index
        found = np.array([-np.inf, *sorted(self.timestamps), np.inf])
        listed = np.array([entry.timestamp for entry in self.stream.index_entries])
        after = found.searchsorted(listed)
        return bool(
            (np.minimum(found[after] - listed, listed - found[after - 1]) * self.time_base_s > CUE_TOLERANCE_S).any()
        )

    def decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Decode a packet, and return the frames that are ready. None flushes the decoder."""
        try:
            frames = self.decoder.decode(packet)
        except av.FFmpegError:
            check_size((self.decoder.width, self.decoder.height), self.limit_pixels, self.name, "video")
            raise
        for frame in frames:  # the header may lie, and the size may change
            check_size((frame.width, frame.height), self.limit_pixels, self.name, "video")
        return frames


@contextmanager
def open_track(source: Source, settings: VideoSettings, deadline: Deadline, threads: int = 1) -> Iterator[VideoTrack]:
    """Open the main video stream of a file or of bytes. FFmpeg's errors are raised as InputError."""
    name = name_of(source, "video")
    head = read_head(source, name)
    # Decoders count their padding too. This stops them from allocating, and `check_size` holds the exact limit.
    guard = {"max_pixels": str(min(2 * settings.limit_pixels + 2**16, 2**31 - 1))}
    options = guard | {"protocol_whitelist": "none"}
    try:
        # An open file, not a name: FFmpeg would take `http:...` as an address.
        with open_source(source, name) as file:
            size = file.seek(0, io.SEEK_END)
            file.seek(max(0, size - 256))
            truncated = _declared_size(head) > size or _is_unfinished_gif(head, file.read())
            file.seek(0)
            with av.open(file, "r", options=options, metadata_errors="replace") as container:
                if container.format.name in _TEXT_FORMATS:
                    raise unreadable_error(head, name, "is not a video")
                stream = _video_stream(container, name)
                check_size((stream.width, stream.height), settings.limit_pixels, name, "video")
                decoder = _decoder(stream)
                decoder.options = guard
                decoder.thread_type, decoder.thread_count = "AUTO", threads
                truncated |= any(entry.pos + entry.size > size for entry in stream.index_entries[-1:])
                yield VideoTrack(name, container, stream, decoder, settings.limit_pixels, deadline, truncated)
    except (av.FFmpegError, OSError) as error:
        raise unreadable_error(head, name, f"can't be decoded ({error.strerror or brief(error)})") from error


def _video_stream(container: InputContainer, name: str) -> av.VideoStream:
    """Return the stream that a player would show, and discard the others."""
    thumbnails = Disposition.attached_pic | Disposition.timed_thumbnails
    videos = [stream for stream in container.streams.video if not stream.disposition & thumbnails]
    if not videos:
        raise InputError(f"{name} has {'only sound and ' * bool(container.streams.audio)}no video stream; {REMEDY}")
    videos = [stream for stream in videos if stream.codec_context is not None]
    if not videos:
        raise DecodeError(f"{name} uses a codec for which there is no decoder; convert it to H.264")
    best = max(videos, key=lambda s: (s.frames != 1, Disposition.default in s.disposition, s.width * s.height))
    for stream in container.streams:
        if stream is not best:
            stream.discard = Discard.all
    return best


def _decoder(stream: av.VideoStream) -> VideoCodecContext:
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and (name := _ALPHA_DECODERS.get(stream.codec_context.name)) in av.codecs_available:
        decoder = av.CodecContext.create(str(name), "r")
        assert isinstance(decoder, VideoCodecContext)
        return decoder
    return stream.codec_context


def _is_unfinished_gif(head: bytes, tail: bytes) -> bool:
    """Return whether a GIF is truncated. Its last frame must end in a zero byte; the trailer is optional."""
    return head.startswith(b"GIF8") and not tail.endswith(b"\0") and b"\0;" not in tail


def _declared_size(head: bytes) -> int:
    """Return the file size in an AVI or Matroska header, or 0. Truncation loses their index, which is at the end."""
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 2**32 - 1 else size  # all ones, here and below, is a live stream's "unknown"
    if head.startswith(b"\x1a\x45\xdf\xa3") and (rest := head.partition(_MATROSKA_SEGMENT)[2]):
        length = 9 - rest[0].bit_length()
        unknown = 2 ** (7 * length) - 1
        size = int.from_bytes(rest[:length]) & unknown
        return 0 if size == unknown else len(head) - len(rest) + length + size
    return 0
