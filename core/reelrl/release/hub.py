"""This module reads a repository on the Hugging Face Hub at one commit, with retries and one-line errors."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from httpx2 import HTTPError
from huggingface_hub import HfApi, RepoFile, errors
from tenacity import RetryCallState, retry, retry_if_exception, stop_after_attempt, wait_chain, wait_fixed

from reelrl.errors import InputError, ReelError, brief
from reelrl.files import file_digest
from reelrl.release.listing import RepoType

RETRY_DELAYS_S = (1, 5, 20)
MAX_RETRY_AFTER_S = 300
_BACKOFF = wait_chain(*map(wait_fixed, RETRY_DELAYS_S))
_T = TypeVar("_T")


@contextmanager
def hub_errors(subject: str) -> Iterator[None]:
    """Turn huggingface_hub's exceptions into ReelErrors that name `subject`."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{subject} is gated ({_reason(error)}); ask for access on its page, and set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(f"the Hub has no {subject} that you may use; check the name, and HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"the Hub has no such revision of {subject}; check it") from error
    except (HTTPError, errors.EntryNotFoundError, errors.OfflineModeIsEnabled, errors.XetDownloadError) as error:
        status = status_of(error) or 0
        remedies = {400: "correct that", 401: "check HF_TOKEN", 403: "check what HF_TOKEN may do", 429: "wait a while"}
        remedy = remedies.get(status, "wait a while" if status >= 500 else "check the network and HF_TOKEN")
        raise ReelError(f"the Hub failed on {subject} ({_reason(error)}); {remedy}, and run this again") from error


def _reason(error: Exception) -> str:
    """Return the server's own words if it gave any. The first line of the client's message lacks them."""
    if not isinstance(error, errors.HfHubHTTPError):
        return brief(error)
    return f"{status_of(error)}: {' '.join((error.server_message or brief(error)).split())[:300].rstrip('.')}"


def status_of(error: BaseException | None) -> int | None:
    """Return the HTTP status of a Hub error, or None for any other error."""
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_transient(error: BaseException) -> bool:
    status = status_of(error)
    return isinstance(error, HTTPError) and (status is None or status == 429 or status >= 500)


def _retry_delay(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = error.response.headers.get("Retry-After", "") if isinstance(error, errors.HfHubHTTPError) else ""
    return min(MAX_RETRY_AFTER_S, int(asked)) if asked.isdigit() else _BACKOFF(state)


@retry(
    retry=retry_if_exception(_is_transient),
    wait=_retry_delay,
    stop=stop_after_attempt(len(RETRY_DELAYS_S) + 1),
    reraise=True,
)
def with_retries(call: Callable[[], _T]) -> _T:
    """Make a request to the Hub, and retry it after a 429, a 5xx or a dropped connection.

    huggingface_hub retries downloads by itself, but none of its other requests.
    """
    return call()


@dataclass(frozen=True)
class Repository:
    """A Repository is a model or dataset on the Hub at a fixed commit."""

    name: str
    type: RepoType
    commit: str
    is_public: bool = False

    @classmethod
    def resolve(cls, name: str, kind: RepoType, revision: str | None) -> Self:
        """Resolve a branch or tag to its commit, so that later requests are consistent even if it moves."""
        info = with_retries(lambda: HfApi().repo_info(name, repo_type=kind, revision=revision))
        return cls(name, kind, str(info.sha), info.private is False)

    def files(self) -> dict[str, RepoFile]:
        """Return the metadata of every file, by path."""
        listed = with_retries(
            lambda: list(HfApi().list_repo_tree(self.name, recursive=True, revision=self.commit, repo_type=self.type))
        )
        return {item.path: item for item in listed if isinstance(item, RepoFile)}

    def download(self, path: str, folder: Path, again: bool = False) -> Path:
        """Download a file into `folder`. Its size is checked, but not its hash. `again` bypasses the cache."""
        options = {"repo_type": self.type, "revision": self.commit, "local_dir": folder, "force_download": again}
        try:
            return Path(HfApi().hf_hub_download(self.name, path, **options))  # type: ignore[call-overload]
        except (ValueError, errors.LocalEntryNotFoundError) as error:  # the client wraps a failed HEAD request in these
            if isinstance(error.__cause__, HTTPError | errors.OfflineModeIsEnabled):
                raise error.__cause__ from None
            raise


def is_same(remote: RepoFile | None, path: Path, sha256: str | None = None) -> bool:
    """Return whether a local file equals the Hub's. The Hub has an LFS file's SHA-256, and any other's git SHA-1."""
    if remote is None or not path.is_file() or remote.size != path.stat().st_size:
        return False
    if remote.lfs:
        return remote.lfs.sha256 == (sha256 or file_digest(path))
    with path.open("rb") as file:
        blob = hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % remote.size, usedforsecurity=False))
    return remote.blob_id == blob.hexdigest()
