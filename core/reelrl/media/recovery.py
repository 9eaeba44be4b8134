"""Sample a video in a worker process, and fall back in steps when that fails. All steps share one deadline."""

import hashlib
import signal
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from reelrl.config.schema import Settings, VideoSettings
from reelrl.errors import InputError
from reelrl.files import read_json, write_json
from reelrl.media import decoders
from reelrl.media.frame import Fit
from reelrl.media.other_reader import read_with_decord
from reelrl.media.source import REMEDY, Damaged, Source, TooSlow, Undecodable, name_of, too_slow
from reelrl.media.video import Timed, read_frames, read_in_order, read_what_exists
from reelrl.types import MediaOptions
from reelrl.workers import CallFailed, OutOfTime

Reader = Callable[[Source, MediaOptions, Fit, VideoSettings], Timed]
LAST_RESORT = "surviving frames"
READERS: dict[str, Reader] = {
    "PyAV": read_frames,
    "decord": read_with_decord,
    "sequential decoding": read_in_order,
    LAST_RESORT: read_what_exists,
}


@dataclass(frozen=True)
class Recovery:
    falls_back: bool = False
    folder: Path | None = None  # for the failures that cost time; all ranks share it, and it outlasts a resume

    @classmethod
    def of_run(cls, settings: Settings) -> Self:
        policy = settings.data.bad_media
        return cls(policy == "recover", None if policy == "stop" else settings.run.folder / "bad_videos")


def sample_video(
    source: Source, options: MediaOptions, fit: Fit, settings: VideoSettings, recovery: Recovery, is_clip: bool
) -> tuple[Timed, str | None]:
    """The frames, and how they were recovered, if they were."""
    name, known = name_of(source, "video"), _Failures(recovery.folder, source, settings)
    readers = list(READERS.items())[: None if recovery.falls_back else 1]
    deadline = "clip deadline" if is_clip else "deadline"  # one slow span says nothing of the others
    left_s, stall_s = settings.timeout_s, settings.timeout_s / len(readers)
    errors: list[InputError] = []
    with decoders.free_worker:
        if known.get(deadline):
            raise too_slow(name, settings.timeout_s)
        for step, reader in readers:
            if step != LAST_RESORT and any(isinstance(error, Damaged) for error in errors):
                continue  # no reader can give what the file does not hold, and decord would spin on it
            if failure := known.get(step):
                outcome: object = CallFailed(failure)
            else:
                outcome, seconds = decoders.call(reader, (source, options, fit, settings), settings, left_s, stall_s)
                left_s -= seconds
            if isinstance(outcome, list):
                return outcome, f"by {step}: {str(errors[0]).rpartition('; ')[0]}" if errors else None
            if isinstance(outcome, OutOfTime | TooSlow):
                known.add(deadline, "out of time")
                raise too_slow(name, settings.timeout_s)
            if isinstance(outcome, CallFailed):
                if not failure and not str(outcome).endswith(f"status {-signal.SIGKILL}"):  # that came from outside
                    known.add(step, str(outcome))
                outcome = Undecodable(f"{name} can't be decoded ({step}: {outcome}); {REMEDY}")
            assert isinstance(outcome, InputError)
            if not isinstance(outcome, Undecodable):  # such as an empty file
                raise outcome
            errors.append(outcome)
    raise errors[0]


@dataclass(frozen=True)
class _Failures:
    """One video's. A new file, or another limit, starts afresh."""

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
            own = path.with_name(f".{uuid.uuid4().hex}")  # two ranks may find the same fault at once
            write_json(own, {"video": name_of(self.source, "video"), "step": step, "failure": failure})
            own.replace(path)
