"""Download the media that rows refer to by URL into a local cache."""

import os
import time
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from reelrl.data.entries import kind_by_name
from reelrl.errors import InputError, brief
from reelrl.files import atomic, joint_digest, writer_lock

MAX_BYTES = 4 << 30
READ_TIMEOUT_S, DEADLINE_S = 30, 600


def download(url: str) -> Path:
    """Return the cached file for a URL, downloading it on first use."""
    try:
        name = Path(urlsplit(url).path)
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        path = cache / "reelrl" / (joint_digest([url])[:32] + (name.suffix if kind_by_name(name.name) else ""))
        with writer_lock(path):
            if not path.exists():
                _fetch(url, path)
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise InputError(f"{url} can't be downloaded ({brief(error)}); correct it, or remove the row") from error
    return path


def _fetch(url: str, path: Path) -> None:
    deadline = time.monotonic() + DEADLINE_S
    with httpx2.stream("GET", url, follow_redirects=True, timeout=READ_TIMEOUT_S) as response:
        if not response.is_success:
            raise ValueError(f"status {response.status_code}")
        with atomic(path) as scratch, scratch.open("wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                if file.tell() > MAX_BYTES or time.monotonic() > deadline:
                    raise ValueError(f"it is over {MAX_BYTES >> 30} GiB, or takes over {DEADLINE_S} s")
