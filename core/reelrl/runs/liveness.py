"""Let readers see whether a writer is alive, by the lock that it holds, without ever making a writer fail.

A writer holds an exclusive `flock`, and a reader takes a shared one for a moment.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any


def lock_for_writing(file: IO[Any] | int) -> None:
    """Take the exclusive lock. Wait for readers, and raise BlockingIOError if another writer holds it.

    NFS needs the file to be open for both reading and writing.
    """
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # only a writer keeps us from this one
            fcntl.flock(file, fcntl.LOCK_UN)
            time.sleep(0.01)


@contextmanager
def probing_lock(path: Path) -> Iterator[bool]:
    """Yield whether a writer may hold the lock. If none does, writers wait until the block ends. Nothing is written."""
    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(path.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
            may_be_held = False
        except FileNotFoundError:
            may_be_held = False
        except OSError:  # it is held, or this file system or user can't tell
            may_be_held = True
        yield may_be_held
