"""Sample a video in a worker process, falling back to other readers on failure. All attempts share one deadline."""

import hashlib
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from reelrl.config.schema import Settings, VideoSettings
from reelrl.errors import InputError
from reelrl.files import read_json, write_json
from reelrl.media import decoders
from reelrl.media.decord_reader import read_with_decord
from reelrl.media.frame import Fit
from reelrl.media.source import REMEDY, DamagedVideo, DecodeError, DecodeTimeout, Source, name_of, timeout_error
from reelrl.media.video import TimedFrames, read_frames, read_intact_frames, read_sequentially
from reelrl.types import MediaOptions
from reelrl.workers import CallFailed, OutOfTime

Reader = Callable[[Source, MediaOptions, Fit, VideoSettings], TimedFrames]
LAST_RESORT = "surviving frames"
READERS: dict[str, Reader] = {
    "PyAV": read_frames,
    "decord": read_with_decord,
    "sequential decoding": read_sequentially,
    LAST_RESORT: read_intact_frames,
}


@dataclass(frozen=True)
class Recovery:
    """A Recovery says whether to try the fallback readers, and where to cache slow failures."""

    falls_back: bool = False
    folder: Path | None = None  # caches crashes and timeouts; shared by all ranks, and reused on resume

    @classmethod
    def of_run(cls, settings: Settings) -> Self:
        """Return the recovery policy that a run's `data.bad_media` selects."""
        policy = settings.data.bad_media
        return cls(policy == "recover", None if policy == "stop" else settings.run.folder / "bad_videos")


def sample_video(
    source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings, recovery: Recovery, is_clip: bool
) -> tuple[TimedFrames, str | None]:
    """Return the sampled frames, and a description of the fallback that produced them, or None if none was needed."""
    name, failures = name_of(source, "video"), _FailureCache(recovery.folder, source, settings)
    readers = list(READERS.items())[: None if recovery.falls_back else 1]
    deadline = "clip deadline" if is_clip else "deadline"  # a slow clip does not mean the whole video is slow
    left_s, stall_s = settings.timeout_s, settings.timeout_s / len(readers)
    errors: list[InputError] = []
    with decoders.worker_slots:
        if failures.get(deadline):
            raise timeout_error(name, settings.timeout_s)
        for step, reader in readers:
            if step != LAST_RESORT and any(isinstance(error, DamagedVideo) for error in errors):
                continue  # no reader can give what the file does not hold, and decord would spin on it
            if failure := failures.get(step):
                outcome: object = CallFailed(failure)
            else:
                outcome, seconds = decoders.call(reader, (source, options, fit, settings), settings, left_s, stall_s)
                left_s -= seconds
            if isinstance(outcome, list):
                return outcome, f"by {step}: {str(errors[0]).rpartition('; ')[0]}" if errors else None
            if isinstance(outcome, OutOfTime | DecodeTimeout):
                failures.add(deadline, "out of time")
                raise timeout_error(name, settings.timeout_s)
            if isinstance(outcome, CallFailed):
                if not failure and not str(outcome).endswith(f"status {-signal.SIGKILL}"):  # an external kill
                    failures.add(step, str(outcome))
                outcome = DecodeError(f"{name} can't be decoded ({step}: {outcome}); {REMEDY}")
            assert isinstance(outcome, InputError)
            if not isinstance(outcome, DecodeError):  # such as an empty file
                raise outcome
            errors.append(outcome)
    raise errors[0]


@dataclass(frozen=True)
class _FailureCache:
    """A _FailureCache records one video's crashes and timeouts on disk, keyed by the file and the limits."""

    folder: Path | None
    source: Source
    settings: VideoSettings

    @cached_property
    def _key(self) -> str:
        if isinstance(self.source, bytes):
            digest = hashlib.sha256(self.source)
        else:
            status = self.source.stat()
            digest = hashlib.sha256(ascii((str(self.source.absolute()), status.st_size, status.st_mtime_ns)).encode())
        digest.update(repr((self.settings.timeout_s, self.settings.memory_mb)).encode())
        return digest.hexdigest()[:24]

    def _path(self, step: str) -> Path | None:
        try:
            return self.folder and self.folder / f"{self._key}-{step.replace(' ', '-')}.json"
        except (OSError, ValueError):  # the reader says what is wrong with the path
            return None

    def get(self, step: str) -> str | None:
        return read_json(path)["failure"] if (path := self._path(step)) and path.exists() else None

    def add(self, step: str, failure: str) -> None:
        if path := self._path(step):
            write_json(path, {"video": name_of(self.source, "video"), "step": step, "failure": failure})
