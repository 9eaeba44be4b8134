"""This module writes files atomically, hashes them, and reads and writes versioned JSON."""

import hashlib
import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from rich.filesize import decimal

from reelrl.errors import InputError, ReelError, brief, naming_full_disk

FORMAT = 1
PARTIAL = ".partial"
MAX_FILES = 1_000_000  # the most entries in a manifest
MAX_NESTING = 100  # the deepest nesting in JSON and YAML
_WRITERS = [threading.Lock() for _ in range(64)]
_Model = TypeVar("_Model", bound=BaseModel)


def sync(path: Path) -> None:
    """Flush a file or a folder to disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def _discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    scratch = _partial(path.absolute())
    scratch.parent.mkdir(parents=True, exist_ok=True)
    _discard(scratch)
    try:
        with naming_full_disk(path, scratch):
            yield scratch
    finally:
        _discard(scratch)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a new folder, and rename it to `path` if the block succeeds."""
    with _scratch(path) as scratch:
        yield scratch
        for written in [*scratch.rglob("*"), scratch]:
            sync(written)
        scratch.replace(path)
        sync(scratch.parent)


def writer_lock(path: Path) -> threading.Lock:
    """Return the lock to hold where several threads may write the same file."""
    return _WRITERS[hash(path) % len(_WRITERS)]


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary folder next to `path`, so that it is on the same file system."""
    with _scratch(path) as scratch:
        scratch.mkdir()
        yield scratch


def remove_folder(path: Path) -> None:
    """Remove a folder so that a kill never leaves a part of it under its own name."""
    with _scratch(path.with_name(f"{path.name}.old")) as scratch:
        path.rename(scratch)


def sweep_partials(folder: Path) -> None:
    """Remove the temporary files that killed processes left in `folder`."""
    for path in folder.glob(f".*{PARTIAL}"):
        _discard(path)


def text_encoding(start: bytes, default: str = "utf-8") -> str:
    """Return the encoding of the text that starts with these bytes.

    A byte order mark, or the zero bytes of UTF-16 and UTF-32, decide it. Any other text is taken to be in `default`:
    legacy encodings are never guessed.
    """
    detected = json.detect_encoding(start)
    return default if detected == "utf-8" else detected


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON object atomically, with the format version as its first key."""
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that `write_json` wrote, and return it without its `format` key. A newer format is refused."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({brief(error)}); restore it from its source") from error
    version = content.pop("format", None) if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f'{path} is not a reelrl file: it has no "format" number; check the path')
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this reelrl reads up to {FORMAT}; upgrade reelrl")
    return content


def first_validation_error(error: ValidationError) -> tuple[str, str]:
    """Return the dotted key and the message of pydantic's first error. The key is empty for a rule across fields."""
    first = error.errors()[0]
    return ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")


def read_model(path: Path, model: type[_Model], kind: str) -> _Model:
    """Read a versioned JSON file into a pydantic model. `kind` describes the expected file in errors."""
    try:
        return model.model_validate(read_json(path))
    except ValidationError as error:
        where, message = first_validation_error(error)
        raise InputError(f"{path} is not {kind} ({where and f'{where}: '}{message}); correct that entry") from error


def check_space(folder: Path, needed: int) -> None:
    """Raise unless the file system of `folder`, which need not exist yet, has `needed` bytes free."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise ReelError(f"{folder} needs {decimal(needed)}, and has {decimal(free)} free; free some space")


def is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)


def file_digest(path: Path) -> str:
    """Return the file's SHA-256 in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digests(paths: Iterable[Path]) -> list[str]:
    """Hash the files in parallel, and return their SHA-256 digests in order."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(file_digest, paths))


def joint_digest(parts: Iterable[str]) -> str:
    """Return one SHA-256 digest of several strings."""
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
