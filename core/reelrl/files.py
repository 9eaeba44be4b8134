"""This module writes files atomically, hashes them, and reads and writes versioned JSON."""

import hashlib
import json
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from pydantic import BaseModel, ValidationError
from rich.filesize import decimal

from reelrl.errors import InputError, ReelError, brief, naming_full_disk
from reelrl.masking import mask
from reelrl.output_lock import LOCK, lock_file

FORMAT = 1
PARTIAL = ".partial"
MAX_FILES = 1_000_000  # the most entries in a manifest
MAX_NESTING = 100  # the deepest nesting in JSON and YAML
_SCRATCH = re.compile(rf"\..*\.[0-9a-f]{{12}}{re.escape(PARTIAL)}")
_WRITERS: "WeakValueDictionary[Path, threading.Lock]" = WeakValueDictionary()
_WRITERS_GUARD = threading.Lock()
_Model = TypeVar("_Model", bound=BaseModel)


def sync(path: Path) -> None:
    """Flush a file or a folder to disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _discard(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """Yield an unused hidden name next to `path`. A lock beside it tells other processes that it is still in use."""
    folder = path.absolute().parent
    folder.mkdir(parents=True, exist_ok=True)
    _sweep_once(folder)
    with ExitStack() as stack:
        while True:
            scratch = folder / f".{path.absolute().name:.50}.{secrets.token_hex(6)}{PARTIAL}"
            with suppress(BlockingIOError):  # a sweep saw the lock's file before we held it
                stack.enter_context(lock_file(Path(f"{scratch}{LOCK}")))
                break
        stack.callback(_discard, scratch)
        with naming_full_disk(path, scratch):
            yield scratch


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a new folder, and rename it to `path` if the block succeeds.

    If several processes write one file at once, each succeeds, and the file is one of their versions.
    """
    with _scratch(path) as scratch:
        yield scratch
        for written in [*scratch.rglob("*"), scratch]:
            sync(written)
        scratch.replace(path)
        sync(scratch.parent)


def writer_lock(path: Path) -> threading.Lock:
    """Return the lock to hold where several threads may write the same file."""
    with _WRITERS_GUARD:
        return _WRITERS.setdefault(path, threading.Lock())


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


def sweep_partials(folder: Path, is_ours: bool = False) -> None:
    """Remove the temporary files that killed processes left in `folder`, and none that a process is still writing.

    `is_ours` says that the caller has the folder to itself. Then those go too whose writer can't be proved dead: an
    earlier reelrl's, and all on a file system without locks.
    """
    for name in {path.name.removesuffix(LOCK) for path in folder.glob(f".*{PARTIAL}*")}:
        if _SCRATCH.fullmatch(name) or (is_ours and name.endswith(PARTIAL)):
            # It may be in use, or another user's.
            with suppress(OSError), lock_file(folder / f"{name}{LOCK}") as is_locked:
                if is_locked or is_ours:
                    _discard(folder / name)


@lru_cache(4096)
def _sweep_once(folder: Path) -> None:
    """Sweep before this process's first write in a folder. Listing a large cache before each would be slow."""
    sweep_partials(folder)


def folder_contents(folder: Path) -> set[str]:
    """Return the names in a folder, which need not exist, without locks and temporary files."""
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    return {name for name in names if not name.endswith(LOCK) and not _SCRATCH.fullmatch(name)}


def text_encoding(start: bytes, default: str = "utf-8") -> str:
    """Return the encoding of the text that starts with these bytes.

    A byte order mark, or the zero bytes of UTF-16 and UTF-32, decide it. Any other text is taken to be in `default`:
    legacy encodings are never guessed.
    """
    detected = json.detect_encoding(start)
    return default if detected == "utf-8" else detected


def write_text(path: Path, text: str, *, exact: bool = False) -> None:
    """Write UTF-8 text atomically, with its secrets masked. `exact` is for source, and for lists of files."""
    with atomic(path) as scratch:
        scratch.write_text(text if exact else mask(text), encoding="utf-8")


def write_json(path: Path, content: dict[str, Any], *, exact: bool = False) -> None:
    """Write a JSON object atomically, with the format version as its first key."""
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=1, ensure_ascii=False) + "\n", exact=exact)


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


def link_or_copy(source: Path, target: Path, link: bool) -> None:
    """Link a large file so that it takes no more space, or copy one that the user may edit."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not link:
        shutil.copy(source, target)
        target.chmod(target.stat().st_mode | 0o200)
        return
    try:
        os.link(source.resolve(), target)
    except OSError:  # another file system
        target.symlink_to(source.resolve())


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
