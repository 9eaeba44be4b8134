"""Give one command at a time the right to write an output.

The locks are `flock`s, which the kernel releases however the process ends. Their files are hidden, and are removed on
release. One that a killed process left behind stops nothing, and the next writer removes it.
"""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from reelrl.errors import InputError

LOCK = ".reelrl.lock"  # the name of a folder's lock file, and the ending of every other
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # some cluster file systems have no locks


@contextmanager
def lock_file(path: Path) -> Iterator[bool]:
    """Create and lock a file, and remove it afterwards. Raise BlockingIOError if someone else holds it.

    Yield whether the file system really has locks.
    """
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only a file that is open for writing
        try:
            is_locked = _flock(descriptor)
            if not _is_still_at(descriptor, path):  # its last holder has removed it in the meantime
                continue
            try:
                yield is_locked
            finally:
                if _is_still_at(descriptor, path):
                    path.unlink(missing_ok=True)
            return
        finally:
            os.close(descriptor)


def _flock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def _is_still_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Lock a folder whose files are written in place. Raise InputError if another command is writing it."""
    with exclusively(folder, folder / LOCK), _excluding(folder, _lock_beside(folder)):
        yield


@contextmanager
def replacing(folder: Path) -> Iterator[None]:
    """Lock a folder that is replaced as a whole. The lock lies beside it, so the folder need not exist until then."""
    with exclusively(folder, _lock_beside(folder)), _excluding(folder, folder / LOCK):
        yield


def _lock_beside(folder: Path) -> Path:
    parent, name = os.path.split(os.path.normpath(folder.absolute()))
    return Path(parent, f".{name:.50}{LOCK}")


@contextmanager
def exclusively(output: Path, lock: Path) -> Iterator[None]:
    """Hold one lock file for an output. The folders that are made for it are removed again if they stay empty."""
    with ExitStack() as stack:
        for folder in reversed([folder for folder in lock.parents if not folder.exists()]):
            stack.callback(_remove_if_empty, folder)
        with _refusing(output):
            lock.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_file(lock))
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _excluding(folder: Path, other_lock: Path) -> Iterator[None]:
    """Refuse if the folder's other kind of lock is held, and lock the folder itself, as apply_fixes.py does."""
    with ExitStack() as stack:
        with _refusing(folder):
            if other_lock.exists():
                with lock_file(other_lock):
                    pass
            if folder.is_dir():
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                try:
                    _flock(descriptor)
                except OSError as error:
                    if error.errno != errno.EBADF:  # NFS, for a descriptor that is not open for writing
                        raise
        yield


@contextmanager
def _refusing(output: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError as error:
        raise InputError(f"another process is writing {output}; wait until it ends, or write somewhere else") from error
