"""Read and write RELEASE_FILES.json, which lists each file's size and digest, archive members and pinned files."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, model_validator

from reelrl.files import MAX_FILES, atomic, file_digest, file_digests, read_model, write_json
from reelrl.release.apply_fixes import stays_inside
from reelrl.release.sums import SIGNATURE, SUMS, format_sums

LISTING = "RELEASE_FILES.json"
MANIFESTS = (LISTING, SUMS)
CARD, TRANSFER, LAYOUT = DOCUMENTS = ("README.md", "TRANSFER.md", "DATA_LAYOUT.md")
CORE = "core.tar"
RepoType = Literal["model", "dataset"]
log = logging.getLogger(__name__)


def _inside(path: str) -> str:
    if not stays_inside(path):
        raise ValueError(f"{path!r} is not a plain path inside the folder")
    return path


def _distinct(paths: Iterable[str]) -> None:
    counts = Counter(paths)
    for path in (path for path, count in counts.items() if count > 1):
        raise ValueError(f"{path} is listed twice")
    for path in {path.rpartition("/")[0] + "/" for path in counts}:
        while path := path.rpartition("/")[0]:
            if path in counts:
                raise ValueError(f"{path} is listed as a file and as a folder")


InsidePath = Annotated[str, AfterValidator(_inside)]


class Upstream(BaseModel):
    """An Upstream says where on the Hub a pinned file is downloaded from."""

    repo: str
    type: RepoType
    revision: str
    path: InsidePath


class ListedFile(BaseModel):
    """A ListedFile gives a file's path in the release, its size and its digest."""

    path: InsidePath
    size: NonNegativeInt
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class ReleaseEntry(ListedFile):
    """A ReleaseEntry is a top-level file of a release, which may be an archive or a pinned file."""

    upstream: Upstream | None = None  # set for a pinned file, which the release does not contain
    members: Annotated[list[ListedFile], Field(max_length=MAX_FILES)] | None = None  # set for an archive


class Listing(BaseModel):
    """A Listing holds the contents of RELEASE_FILES.json, or of a file of pins."""

    name: str | None = None
    source_commit: str | None = None
    payload: list[InsidePath] | None = None  # the folders in which an unlisted file is an extra; if None, all
    files: Annotated[list[ReleaseEntry], Field(max_length=MAX_FILES)]

    @model_validator(mode="after")
    def _paths_are_distinct(self) -> Self:
        _distinct(entry.path for entry in self.files)
        # The card is also in the source archive, so that the source builds on its own.
        members = [member.path for entry in self.archives for member in entry.members or ()]
        _distinct([*members, *(entry.path for entry in self.files if entry.path != CARD)])
        return self

    @property
    def carried(self) -> list[ReleaseEntry]:
        """Return the files that the release itself contains."""
        return [entry for entry in self.files if not entry.upstream]

    @property
    def pinned(self) -> list[ReleaseEntry]:
        """Return the files that are downloaded from another repository."""
        return [entry for entry in self.files if entry.upstream]

    @property
    def archives(self) -> list[ReleaseEntry]:
        return [entry for entry in self.files if entry.members is not None]

    @property
    def is_packed(self) -> bool:
        """Return True for a release that `pack` wrote, and False for a source tree's listing."""
        return any(entry.path == CORE for entry in self.archives)

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_model(path, cls, "a list of release files")

    def write(self, path: Path) -> None:
        """Sort the entries by path, and write the JSON file atomically."""
        self.files.sort(key=lambda entry: entry.path)
        write_json(path, self.model_dump(exclude_none=True), exact=True)


def describe(root: Path, paths: Iterable[str]) -> list[ReleaseEntry]:
    """Hash the files, and return their manifest entries."""
    paths = list(paths)
    digests = file_digests(root / path for path in paths)
    return [ReleaseEntry(path=p, size=(root / p).stat().st_size, sha256=d) for p, d in zip(paths, digests, strict=True)]


def write_manifests(root: Path, listing: Listing) -> None:
    """Write RELEASE_FILES.json and then SHA256SUMS, whose presence marks the release as complete."""
    listing.write(root / LISTING)
    digests = {entry.path: entry.sha256 for entry in listing.carried}
    if listing.is_packed:
        digests[LISTING] = file_digest(root / LISTING)
    content = format_sums(digests)
    if (root / SIGNATURE).exists() and not ((root / SUMS).is_file() and (root / SUMS).read_bytes() == content):
        (root / SIGNATURE).unlink()
        log.warning(f"the signature was of the old files, and is removed; run: reelrl release sign {root} --key KEY")
    with atomic(root / SUMS) as scratch:
        scratch.write_bytes(content)
