"""Read and write `manifest.json`, which lists a data set's shards and the videos that they use."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt

from reelrl.errors import InputError
from reelrl.files import MAX_FILES, file_digest, read_model, write_json

MANIFEST = "manifest.json"
LOCAL, VIDEO_METADATA = "local", "video_metadata.json"  # the outputs of `data video-metadata`
Split = Literal["train", "val"]


def is_manifest(path: Path) -> bool:
    """Return whether a file is a reelrl manifest, as opposed to JSON rows or another tool's manifest.json."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    lists_shards = re.search(rb'"shards"\s*:\s*[^\s\d]', start)  # an import's report only counts them
    return b'"format"' in start and bool(lists_shards) and not start.lstrip().startswith(b"[")


def changed(path: Path) -> InputError:
    """Return the error for a file that no longer matches its manifest entry."""
    return InputError(f"{path} differs from its entry in the manifest; copy it again, or update the manifest")


def _stays_inside(path: str) -> str:
    if not path or path[0] == "/" or ".." in path.split("/"):
        raise ValueError(f"{path!r} leaves the manifest's folder")
    return path


class FileEntry(BaseModel):
    """A FileEntry holds a file's path relative to the manifest, its size and its SHA-256."""

    path: Annotated[str, AfterValidator(_stays_inside)]
    size: NonNegativeInt
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]

    @classmethod
    def describe(cls, root: Path, path: str, **fields: object) -> Self:
        """Build the entry for `root / path` by hashing the file."""
        measured = {"path": path, "size": (root / path).stat().st_size, "sha256": file_digest(root / path)}
        return cls.model_validate(measured | fields)


class ShardEntry(FileEntry):
    """A ShardEntry describes a shard, whose rows all belong to one split and one data source."""

    split: Split
    source: str
    rows: NonNegativeInt


class Manifest(BaseModel):
    """A Manifest lists the shards of a data set, and exactly the videos that they use."""

    shards: Annotated[list[ShardEntry], Field(max_length=MAX_FILES)]
    videos: Annotated[list[FileEntry], Field(max_length=MAX_FILES)] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_model(path, cls, "a data manifest")

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(), exact=True)
