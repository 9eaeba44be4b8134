"""`local/video_metadata.json`: what is known here of each video, so that none is probed twice."""

import os
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from reelrl.config.schema import VideoSettings
from reelrl.data.manifest import LOCAL, VIDEO_METADATA, changed
from reelrl.errors import InputError
from reelrl.files import file_digest, read_model, write_json


class Metadata(BaseModel):
    """The keywords of transformers' `VideoMetadata`, which refuses any others."""

    total_num_frames: int
    fps: float
    width: int
    height: int
    duration: float


class Probe(BaseModel):
    size: int
    mtime_ns: int
    sha256: str
    codec: str | None = None
    metadata: Metadata | None = None
    problem: str | None = None

    @classmethod
    def take(cls, path: Path, settings: VideoSettings, sha256: str | None = None) -> Self:
        """`sha256` is what the manifest expects."""
        from reelrl.media.probe import probe_video

        status = path.stat()
        probe = cls(size=status.st_size, mtime_ns=status.st_mtime_ns, sha256=file_digest(path))
        try:
            facts = probe_video(path, settings)
        except InputError as error:
            probe.problem = str(error)
            return probe
        shown = {"fps": facts.fps, "width": facts.width, "height": facts.height, "duration": facts.duration}
        probe.codec, probe.metadata = facts.codec, Metadata.model_validate({"total_num_frames": facts.frames} | shown)
        if facts.damage:
            probe.problem = f"{path} is damaged ({facts.damage}); replace the file or remove its rows"
        elif sha256 and sha256 != probe.sha256:
            probe.problem = str(changed(path))
        return probe

    def describes(self, status: os.stat_result) -> bool:
        return (self.size, self.mtime_ns) == (status.st_size, status.st_mtime_ns)


class VideoFacts(BaseModel):
    videos: dict[str, Probe] = {}  # by path from the data's folder
    shards: list[str] = []  # those written beside this file

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / LOCAL / VIDEO_METADATA
        return read_model(path, cls, "video metadata") if path.exists() else cls()

    def write(self, folder: Path) -> None:
        write_json(folder / LOCAL / VIDEO_METADATA, self.model_dump(exclude_none=True))
