"""Atomic writes, digests and versioned JSON."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reelrl.errors import InputError, brief

FORMAT = 1
PARTIAL = ".partial"


def _sync(path: Path) -> None:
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
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a new folder, which takes the name `path` only once it is whole."""
    scratch = _partial(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    _discard(scratch)
    try:
        yield scratch
        for written in [*scratch.rglob("*"), scratch]:
            _sync(written)
        scratch.replace(path)
        _sync(path.parent)
    finally:
        _discard(scratch)


def remove_folder(path: Path) -> None:
    """Remove a folder so that a kill never leaves a part of it under its own name."""
    shutil.rmtree(path.rename(_partial(path)))


def sweep_partials(folder: Path) -> None:
    """Remove what killed writers left in `folder`."""
    for path in folder.glob(f".*{PARTIAL}"):
        _discard(path)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """One of our JSON files, without its `format` key. A newer format is refused."""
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


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digests(paths: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(file_digest, paths))


def joint_digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
