"""These are the errors that a user can act on. The command line prints each as one line, without a traceback."""

import difflib
import errno
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # no space, no quota, or a limit on a file's size
PRINTED_ERRORS = "REELRL_PRINTED_ERRORS"  # names a folder in which a node's ranks mark the errors that they print

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


class ReelError(Exception):
    """A check or a run failed."""

    exit_code = 1


class InputError(ReelError):
    """The usage or the input is bad. The message names the file, row or key, and the remedy."""

    exit_code = 2


class Unusable(InputError):
    """One data row can't be used. Training skips it and continues."""


class Diverged(ReelError):
    """The weights or gradients are no longer finite, so no checkpoint is saved."""


class Unrecorded(ReelError):
    """A step's records can't be written, so no checkpoint is saved: it would be ahead of the run's metrics."""


class Interrupted(ReelError):
    """A signal stopped the run. The exit code is the shell's for that signal."""

    def __init__(self, signal_number: int, message: str = "stopped by a signal") -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return type(self), (self.signal_number, str(self))


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Raise an InputError that names the pip extra to install if one of the modules is missing."""
    for module in (module for module in modules if find_spec(module) is None):
        raise InputError(f"{feature} needs {module}; in reelrl's source folder, run: pip install '.[{extra}]'")


def suggest(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return the hint for an unknown name: the closest known name, or else `otherwise`, or else a list of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"did you mean {close[0]}?"
    return otherwise or "choose from " + ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def count(number: int, noun: str) -> str:
    """Return the number with its noun in the singular or plural, such as "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Return text with its control characters written as escapes, so that data can't command the user's terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def brief(error: BaseException) -> str:
    """Return the first line of a library's error, for quoting in one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".")[:300] if lines else type(error).__name__


def print_json_error(message: str) -> None:
    """Print `{"error": message}` on standard output if the command line has `--json`. Only rank 0 prints."""
    options = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in options and os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # the error may be that standard output can't be written
            print(json.dumps({"error": message}), flush=True)


@contextmanager
def naming_full_disk(path: Path, scratch: Path | None = None) -> Iterator[None]:
    """Make a full disk's error name `path`. A failed write names no file, or only its `scratch` file."""
    try:
        yield
    except OSError as error:
        named = Path(str(error.filename2 or error.filename or path))
        if error.errno in DISK_FULL and (named == path or named.is_relative_to(scratch or path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
