"""`manifest.json`: the shards of a data set, and exactly the videos that they use."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, ValidationError

from reelrl.errors import InputError
from reelrl.files import file_digest, read_json, write_json

MANIFEST = "manifest.json"
MAX_FILES = 1_000_000
Split = Literal["train", "val"]


def _stays_inside(path: str) -> str:
    if not path or PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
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
        try:
            return cls.model_validate(read_json(path))
        except ValidationError as error:
            problem = error.errors()[0]
            where, message = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
            raise InputError(f"{path} is not a data manifest ({where}: {message}); correct that entry") from error

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump())
