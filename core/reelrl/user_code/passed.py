"""Hold the functions that were passed to the Python API, for as long as that call runs.

Worker processes get theirs as cloudpickle's bytes, over the socket from their trainer. No pickle is written to disk.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from reelrl.errors import InputError
from reelrl.user_code.fingerprint import fingerprint


@dataclass(frozen=True)
class PassedFunction:
    """A PassedFunction is a function from the Python API, with its hash as of the start of the call."""

    function: Callable[..., Any]
    digest: str


_functions: dict[str, PassedFunction] = {}
_pickles: dict[str, bytes] = {}
# A function may change a value that it uses, as when it appends to a list. That must not make it another function
# in the next call, so this maps its hash after a call to the one before.
_earlier_digests: dict[str, str] = {}
ask_trainer: Callable[[str], tuple[bytes, str] | None] | None = None  # set in a worker process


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
def providing(functions: Mapping[str, Callable[..., Any]], pickles: Mapping[str, bytes]) -> Iterator[None]:
    """Let settings name these functions while the block runs. Workers can load those that have a pickle."""
    digests = {spec: fingerprint(function) for spec, function in functions.items()}
    digests = {spec: _earlier_digests.get(digest, digest) for spec, digest in digests.items()}
    _functions.update({spec: PassedFunction(function, digests[spec]) for spec, function in functions.items()})
    _pickles.update(pickles)
    try:
        yield
    finally:
        for spec, function in functions.items():
            del _functions[spec]
            _pickles.pop(spec, None)
            _earlier_digests[fingerprint(function)] = digests[spec]


def for_worker(spec: str) -> tuple[bytes, str] | None:
    """Return the pickle and the hash of a function that a worker asks for."""
    return (_pickles[spec], _functions[spec].digest) if spec in _pickles else None


def find_passed(spec: str) -> PassedFunction:
    """Return the function that such a value stands for."""
    if spec not in _functions and ask_trainer and (sent := ask_trainer(spec)):
        _functions[spec] = PassedFunction(pickle.loads(sent[0]), sent[1])
    if spec not in _functions:
        raise InputError(f"{spec} came from Python, and a run never stores a function; pass it again, or name its file")
    return _functions[spec]
