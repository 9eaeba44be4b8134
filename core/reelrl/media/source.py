"""Open a medium's bytes, and say what they are when they are no medium."""

import io
import re
from pathlib import Path
from typing import BinaryIO

from reelrl.errors import InputError, brief

Source = Path | bytes
REMEDY = "replace the file or remove the row"


class Undecodable(InputError):
    """One reader failed, and another may not."""


class Damaged(Undecodable):
    """A part of the video is missing or spoilt. The rest may be sound."""


class TooSlow(InputError):
    pass


def too_slow(name: str, seconds: float) -> TooSlow:
    return TooSlow(f"{name} took over {seconds:g} s to decode; raise data.video.timeout_s")


def name_of(source: Source, kind: str) -> str:
    return str(source) if isinstance(source, Path) else f"the embedded {kind}"


def open_source(source: Source, name: str) -> BinaryIO:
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
    with open_source(source, name) as file:
        return file.read(1024)


def unreadable(head: bytes, name: str, problem: str) -> InputError:
    """The error for a file that starts with `head`: what a failed download leaves, or else `problem`."""
    if not head:
        return InputError(f"{name} is empty; {REMEDY}")
    if head.startswith(b"version https://git-lfs"):
        return InputError(f"{name} is a Git LFS pointer; fetch its content with `git lfs pull`")
    if not re.search(rb"[\x00-\x08\x0e-\x1f]", head) and "\ufffd" not in head.decode(errors="replace")[:-1]:
        kind = "an HTML page" if re.search(rb"<html|<!doctype html", head, re.IGNORECASE) else "a text file"
        return InputError(f"{name} is {kind}, perhaps left by a failed download; {REMEDY}")
    return Undecodable(f"{name} {problem}; {REMEDY}")
