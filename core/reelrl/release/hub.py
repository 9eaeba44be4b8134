"""One commit of a repository on the Hugging Face Hub, and the client's errors as ours."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from httpx2 import HTTPError
from huggingface_hub import HfApi, RepoFile, errors

from reelrl.errors import InputError, ReelError, brief
from reelrl.files import file_digest
from reelrl.release.listing import RepoType

RETRY_DELAYS_S = (1, 5, 20)
_T = TypeVar("_T")


@contextmanager
def hub_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(f"the Hub has no {subject} that you may use; check the name, and HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"the Hub has no such revision of {subject}; check it") from error
    except (HTTPError, errors.EntryNotFoundError, errors.OfflineModeIsEnabled, errors.XetDownloadError) as error:
        raise ReelError(
            f"the Hub failed on {subject} ({brief(error)}); check the network and HF_TOKEN, and run this again"
        ) from error


def status_of(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def patiently(call: Callable[[], _T]) -> _T:
    """The client retries its downloads, but gives up on its other requests at the first 429 or dropped connection."""
    for delay in RETRY_DELAYS_S:
        try:
            return call()
        except HTTPError as error:
            if (status := status_of(error)) and status != 429 and status < 500:
                raise
            asked = error.response.headers.get("Retry-After", "") if isinstance(error, errors.HfHubHTTPError) else ""
            time.sleep(min(300, int(asked)) if asked.isdigit() else delay)
    return call()


@dataclass(frozen=True)
class Repository:
    name: str
    type: RepoType
    commit: str

    @classmethod
    def resolve(cls, name: str, kind: RepoType, revision: str | None) -> Self:
        """Branches and tags move, so everything after this names the commit."""
        info = patiently(lambda: HfApi().repo_info(name, repo_type=kind, revision=revision))
        return cls(name, kind, str(info.sha))

    def files(self) -> dict[str, RepoFile]:
        listed = patiently(
            lambda: list(HfApi().list_repo_tree(self.name, recursive=True, revision=self.commit, repo_type=self.type))
        )
        return {item.path: item for item in listed if isinstance(item, RepoFile)}

    def download(self, path: str, folder: Path, again: bool = False) -> Path:
        """The client checks a download's size, and not its content. `again` bypasses what it has kept."""
        options = {"repo_type": self.type, "revision": self.commit, "local_dir": folder, "force_download": again}
        return Path(HfApi().hf_hub_download(self.name, path, **options))  # type: ignore[call-overload]


def is_same(remote: RepoFile | None, path: Path, sha256: str | None = None) -> bool:
    """The Hub knows a large file by its SHA-256, and a small one by git's SHA-1."""
    if remote is None or not path.is_file() or remote.size != path.stat().st_size:
        return False
    if remote.lfs:
        return remote.lfs.sha256 == (sha256 or file_digest(path))
    with path.open("rb") as file:
        blob = hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % remote.size, usedforsecurity=False))
    return remote.blob_id == blob.hexdigest()
