"""Cache probe results in `local/video_metadata.json`, so that no video is probed twice."""

import os
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from reelrl.config.schema import VideoSettings
from reelrl.data.manifest import LOCAL, VIDEO_METADATA, changed
from reelrl.errors import InputError
from reelrl.files import file_digest, read_model, write_json


class VideoMetadata(BaseModel):
    """VideoMetadata holds exactly the arguments of transformers' class of that name, which refuses any others."""

    total_num_frames: int
    fps: float
    width: int
    height: int
    duration: float


class Probe(BaseModel):
    """A Probe is the cached result of decoding a whole video, with the file's size, time and hash at that moment."""

    size: int
    mtime_ns: int
    sha256: str
    codec: str | None = None
    metadata: VideoMetadata | None = None
    problem: str | None = None

    @classmethod
    def take(cls, path: Path, settings: VideoSettings, sha256: str | None = None) -> Self:
        """Hash and decode a video. Damage, or a hash that differs from `sha256`, is recorded in `problem`."""
        from reelrl.media.probe import probe_video

        status = path.stat()
        probe = cls(size=status.st_size, mtime_ns=status.st_mtime_ns, sha256=file_digest(path))
        try:
            info = probe_video(path, settings)
        except InputError as error:
            probe.problem = str(error)
            return probe
        fields = {"fps": info.fps, "width": info.width, "height": info.height, "duration": info.duration}
        probe.codec, probe.metadata = (
            info.codec,
            VideoMetadata.model_validate({"total_num_frames": info.frames} | fields),
        )
        if info.damage:
            probe.problem = f"{path} is damaged ({info.damage}); replace the file or remove its rows"
        elif sha256 and sha256 != probe.sha256:
            probe.problem = str(changed(path))
        return probe

    def describes(self, status: os.stat_result) -> bool:
        """Return whether the file's size and modification time are unchanged since the probe."""
        return (self.size, self.mtime_ns) == (status.st_size, status.st_mtime_ns)


class ProbeCache(BaseModel):
    """A ProbeCache is the content of `local/video_metadata.json`."""

    videos: dict[str, Probe] = {}  # by path from the data's folder
    shards: list[str] = []  # the converted shards beside this file

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Load the cache of a data folder, or return an empty one."""
        path = folder / LOCAL / VIDEO_METADATA
        return read_model(path, cls, "video metadata") if path.exists() else cls()

    def write(self, folder: Path) -> None:
        write_json(folder / LOCAL / VIDEO_METADATA, self.model_dump(exclude_none=True))
