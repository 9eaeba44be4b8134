"""Let readers see whether a writer is alive, without ever making a writer fail.

A writer holds an exclusive `flock`, and a reader takes a shared one for a moment. Locks may not reach other machines,
so a trainer also keeps a heartbeat: a file that names its machine, and whose modification time it renews.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from reelrl.files import joint_digest

RUN_LOCK, HEARTBEAT = ".lock", ".heartbeat"
HEARTBEAT_S = 10.0
SILENCE_S = 120.0  # allows for NFS, which caches a file's times for up to 60 s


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


def machine_id() -> str:
    """Return a digest that is the same for all processes under one kernel, and so for all that share its locks."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return joint_digest([boot.read_text() if boot.exists() else socket.gethostname()])


@contextmanager
def heartbeat(folder: Path) -> Iterator[None]:
    """Keep the folder's heartbeat while the block runs. A thread renews it, so a long step does not look like death."""
    path, ending = folder / HEARTBEAT, threading.Event()

    def renew() -> None:
        while not ending.wait(HEARTBEAT_S):
            with suppress(OSError):
                os.utime(path)

    with suppress(OSError):  # on a full disk, the run's next write reports the error
        path.write_text(machine_id())
    thread = threading.Thread(target=renew, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ending.set()
        thread.join()
        with suppress(OSError):
            path.unlink()


@contextmanager
def probing_trainer(folder: Path) -> Iterator[bool]:
    """Yield whether a trainer may be alive in a run's folder. If none holds the lock, none starts within the block."""
    with ExitStack() as stack:
        is_locked: bool | None = False
        try:
            fcntl.flock(stack.enter_context((folder / RUN_LOCK).open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            pass
        except BlockingIOError:
            is_locked = True
        except OSError:  # this file system or this user can't tell
            is_locked = None
        yield _is_alive(folder / HEARTBEAT, is_locked)


def _is_alive(heartbeat: Path, is_locked: bool | None) -> bool:
    """Trust the lock on the trainer's own machine, and the heartbeat elsewhere."""
    try:
        machine, silence = heartbeat.read_bytes(), time.time() - heartbeat.stat().st_mtime
    except OSError:  # the trainer has ended, or is of a version that keeps no heartbeat
        return is_locked is not False
    if is_locked is not None and machine in (b"", machine_id().encode()):
        return is_locked
    return silence < SILENCE_S
