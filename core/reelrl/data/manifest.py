"""`manifest.json`: the shards of a data set, and exactly the videos that they use."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt

from reelrl.errors import InputError
from reelrl.files import MAX_FILES, file_digest, read_model, write_json

MANIFEST = "manifest.json"
LOCAL, VIDEO_METADATA = "local", "video_metadata.json"  # the folder of conversions beside it, and their record
Split = Literal["train", "val"]


def is_manifest(path: Path) -> bool:
    """Other trainers have a manifest.json too, and rows may be JSON."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    lists_shards = re.search(rb'"shards"\s*:\s*[^\s\d]', start)  # an import's report only counts them
    return b'"format"' in start and bool(lists_shards) and not start.lstrip().startswith(b"[")


def changed(path: Path) -> InputError:
    return InputError(f"{path} differs from its entry in the manifest; copy it again, or update the manifest")


def _stays_inside(path: str) -> str:
    if not path or path[0] == "/" or ".." in path.split("/"):
        raise ValueError(f"{path!r} leaves the manifest's folder")
    return path


class FileEntry(BaseModel):
    path: Annotated[str, AfterValidator(_stays_inside)]
    size: NonNegativeInt
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]

    @classmethod
    def describe(cls, root: Path, path: str, **fields: object) -> Self:
        facts = {"path": path, "size": (root / path).stat().st_size, "sha256": file_digest(root / path)}
        return cls.model_validate(facts | fields)


class ShardEntry(FileEntry):
    split: Split
    source: str
    rows: NonNegativeInt


class Manifest(BaseModel):
    shards: Annotated[list[ShardEntry], Field(max_length=MAX_FILES)]
    videos: Annotated[list[FileEntry], Field(max_length=MAX_FILES)] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_model(path, cls, "a data manifest")

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump())
