"""Open a media file or its bytes, and diagnose files that are not media at all."""

import io
import re
from pathlib import Path
from typing import BinaryIO

from reelrl.errors import InputError, brief

Source = Path | bytes
REMEDY = "replace the file or remove the row"


class DecodeError(InputError):
    """One reader failed to decode the file. Another reader may succeed."""


class DamagedVideo(DecodeError):
    """Part of the video is missing or corrupt. The remaining frames may be usable."""


class DecodeTimeout(InputError):
    """Decoding took longer than `data.video.timeout_s`."""


def timeout_error(name: str, seconds: float) -> DecodeTimeout:
    return DecodeTimeout(f"{name} took over {seconds:g} s to decode; raise data.video.timeout_s")


def name_of(source: Source, kind: str) -> str:
    """Return the name to use for a source in error messages."""
    return str(source) if isinstance(source, Path) else f"the embedded {kind}"


def open_source(source: Source, name: str) -> BinaryIO:
    """Open a path or bytes as a binary file. Raise InputError if it is missing or unreadable."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    try:
        if source.exists() and not source.is_file():  # opening a pipe would wait for ever
            raise InputError(f"{name} is not a file; correct the path")
        file = io.FileIO(source)
        file.name = ""  # FFmpeg would go by the extension where it is unsure of the content
        return io.BufferedReader(file)
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist; correct the path, or set data.media_root") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{name} can't be read ({brief(error)}); check its path and permissions") from error


def read_head(source: Source, name: str) -> bytes:
    """Return the first 1024 bytes of a source, from which its format is detected."""
    with open_source(source, name) as file:
        return file.read(1024)


def unreadable_error(head: bytes, name: str, problem: str) -> InputError:
    """Return the error for a file that starts with `head`: a diagnosis of a failed download, or else `problem`."""
    if not head:
        return InputError(f"{name} is empty; {REMEDY}")
    if head.startswith(b"version https://git-lfs"):
        return InputError(f"{name} is a Git LFS pointer; fetch its content with `git lfs pull`")
    if not re.search(rb"[\x00-\x08\x0e-\x1f]", head) and "\ufffd" not in head.decode(errors="replace")[:-1]:
        kind = "an HTML page" if re.search(rb"<html|<!doctype html", head, re.IGNORECASE) else "a text file"
        return InputError(f"{name} is {kind}, perhaps left by a failed download; {REMEDY}")
    return DecodeError(f"{name} {problem}; {REMEDY}")
