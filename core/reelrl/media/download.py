"""Download the media that rows refer to by URL into a local cache, which processes may share."""

import logging
import re
import time
from functools import cache
from pathlib import Path

from reelrl.errors import InputError, ReelError, brief
from reelrl.files import atomic, writer_lock
from reelrl.masking import mask_url
from reelrl.media.source import read_head
from reelrl.threads import in_threads
from reelrl.types import Question, RemoteFile

MAX_BYTES = 4 << 30
READ_TIMEOUT_S, DEADLINE_S = 30, 600
DOWNLOAD_THREADS = 8
log = logging.getLogger(__name__)


def download_media(question: Question) -> None:
    """Download those of the question's media that are not in the cache. Raise InputError if a URL fails."""
    files = [file for ref in question.media for file in ref.remote]
    list(in_threads(_download, files, DOWNLOAD_THREADS) if len(files) > 1 else map(_download, files))


def _download(file: RemoteFile) -> None:
    import httpx2  # few runs have URLs, and every decoder process imports this package

    try:
        with writer_lock(file.path):
            if not file.path.exists() or _is_page(file.path):
                _announce(file.path.parent)
                _fetch(file)
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        reason = "it is not a valid URL" if isinstance(error, httpx2.InvalidURL) else brief(error)  # which quotes it
        message = f"{mask_url(file.url)} can't be downloaded ({reason}); correct it, or remove the row"
        raise InputError(message) from None
    except OSError as error:  # no fault of the row's, so it must not be skipped
        raise ReelError(
            f"can't write in {file.path.parent} ({error.strerror or brief(error)}); "
            "free some space there, or set XDG_CACHE_HOME to another folder"
        ) from error


@cache  # only once
def _announce(folder: Path) -> None:
    log.info(f"downloading media into {folder} as their rows are read")


def _fetch(file: RemoteFile) -> None:
    import httpx2

    deadline, too_large = time.monotonic() + DEADLINE_S, f"it is over {MAX_BYTES >> 30} GiB"
    with httpx2.stream("GET", file.url, follow_redirects=True, timeout=READ_TIMEOUT_S) as response:
        if not response.is_success:
            raise ValueError(f"status {response.status_code}")
        if int(response.headers.get("content-length", 0)) > MAX_BYTES:
            raise ValueError(too_large)
        with atomic(file.path) as scratch:
            with scratch.open("wb") as stream:
                for chunk in response.iter_bytes():
                    stream.write(chunk)
                    if stream.tell() > MAX_BYTES:
                        raise ValueError(too_large)
                    if time.monotonic() > deadline:
                        raise ValueError(f"it takes over {DEADLINE_S} s")
            if _is_page(scratch, response.headers.get("content-type", "")):
                raise ValueError("the server sent an HTML page, other text or nothing, and no image or video")


def _is_page(path: Path, content_type: str = "") -> bool:
    """Return whether a file is empty or is text, such as an error page. A wrong content type alone does not decide."""
    head = read_head(path, str(path)).removeprefix(b"\xef\xbb\xbf").lstrip()
    is_binary = re.search(rb"[\x00-\x08\x0e-\x1f]|^P[1-7]\s", head)  # a Netpbm image can be all text
    return not is_binary and (head[:1] in (b"", b"<", b"{") or content_type.startswith("text/"))
