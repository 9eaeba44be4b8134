"""Failures that the user can act on. The command line prints each as one line, without a traceback."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class ReelError(Exception):
    """A check or a run failed."""

    exit_code = 1


class InputError(ReelError):
    """Bad usage or input. The message names the file, row or key, and the remedy."""

    exit_code = 2


class Unusable(InputError):
    """One row can't be used. Training skips it, and goes on."""


class Diverged(ReelError):
    """The weights or gradients are no longer finite, so that the state is not worth saving."""


class Unrecorded(ReelError):
    """A step can't be written down, so the weights are ahead of the run's folder, and must not be saved."""


class Interrupted(ReelError):
    """A signal stopped the run. The exit code is the shell's for that signal."""

    def __init__(self, signal_number: int, message: str = "stopped by a signal") -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return type(self), (self.signal_number, str(self))


def require_extra(extra: str, needer: str, *modules: str) -> None:
    for module in (module for module in modules if find_spec(module) is None):
        raise InputError(f"{needer} needs {module}; in reelrl's source folder, run: pip install '.[{extra}]'")


def suggest(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown name: the nearest known one, or else `otherwise` or a list of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"did you mean {close[0]}?"
    return otherwise or "choose from " + ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def brief(error: BaseException) -> str:
    """A library's error on one line, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".")[:300] if lines else type(error).__name__
