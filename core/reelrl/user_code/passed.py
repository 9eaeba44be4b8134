"""Hold the functions that were passed to the Python API, for as long as that call runs.

Worker processes get theirs as cloudpickle's bytes, over the socket from their trainer, and the user's source files
in the same way. No pickle is written to disk.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reelrl.errors import InputError
from reelrl.files import joint_digest
from reelrl.user_code import sources
from reelrl.user_code.fingerprint import fingerprint


@dataclass(frozen=True)
class PassedFunction:
    """A PassedFunction is a function from the Python API, with its hash as of the start of the call."""

    function: Callable[..., Any]
    digest: str


@dataclass(frozen=True)
class Pickled:
    """Pickled holds a function for the workers, and the user's files that they import to unpickle it."""

    content: bytes
    files: list[Path]


ForWorker = tuple[dict[Path, bytes], tuple[bytes, str] | None]  # source files, and a function's pickle with its hash
_functions: dict[str, PassedFunction] = {}
_pickles: dict[str, Pickled] = {}
# A function may change a value that it uses, as when it appends to a list. That must not make it another function
# in the next call, so this maps its hash after a call to the one before.
_earlier_digests: dict[str, str] = {}
ask_trainer: Callable[[str], ForWorker] | None = None  # set in a worker process


def python_spec(role: str, name: str) -> str:
    """Return the setting's value for a function from the Python API, such as `<python reward>:exact`."""
    return f"<python {role}>:{name}"


def is_from_python(spec: str) -> bool:
    """Return whether a setting's value names a function that was passed to the Python API."""
    return spec.startswith("<python ")


def is_missing(spec: str) -> bool:
    """Return whether a setting names a function from an earlier call of the Python API."""
    return is_from_python(spec) and spec not in _functions


@contextmanager
def providing(functions: Mapping[str, Callable[..., Any]], pickles: Mapping[str, Pickled]) -> Iterator[None]:
    """Let settings name these functions while the block runs. Workers can load those that have a pickle."""
    digests = {spec: fingerprint(function) for spec, function in functions.items()}
    digests = {spec: _earlier_digests.get(digest, digest) for spec, digest in digests.items()}
    for spec, function in functions.items():
        files = pickles[spec].files if spec in pickles else []
        digest = joint_digest([digests[spec], sources.files_digest(files)]) if files else digests[spec]
        _functions[spec] = PassedFunction(function, digest)
    _pickles.update(pickles)
    try:
        yield
    finally:
        for spec, function in functions.items():
            del _functions[spec]
            _pickles.pop(spec, None)
            _earlier_digests[fingerprint(function)] = digests[spec]


def for_worker(spec: str) -> ForWorker:
    """Return what a worker needs to load a function as the job first read it."""
    files = [] if is_from_python(spec) else sources.source_files(spec)
    contents = {file: sources.read_source(file) for file in files} | (sources.pinned or {})
    return contents, (_pickles[spec].content, _functions[spec].digest) if spec in _pickles else None


def receive(spec: str) -> None:
    """In a worker, get a function's source files from the trainer, and the function itself if it came from Python."""
    if ask_trainer:
        contents, pickled = ask_trainer(spec)
        sources.pinned = contents | (sources.pinned or {})
        if pickled:
            _functions[spec] = PassedFunction(pickle.loads(pickled[0]), pickled[1])


def find_passed(spec: str) -> PassedFunction:
    """Return the function that such a value stands for."""
    if spec not in _functions:
        receive(spec)
    if spec not in _functions:
        raise InputError(f"{spec} came from Python, and a run never stores a function; pass it again, or name its file")
    return _functions[spec]
