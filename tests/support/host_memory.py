"""Measure the memory that a call takes and that the kernel can't drop, so without the files that it maps."""

import threading
from pathlib import Path

import pytest

STATUS = Path("/proc/self/status")
needs_proc = pytest.mark.skipif(not STATUS.exists(), reason="needs /proc")


def anonymous_bytes():
    return 1024 * int(STATUS.read_text().partition("RssAnon:")[2].split()[0])


def peak_growth(work):
    """Return the most that this process's anonymous memory grew by during the call, sampled every millisecond."""
    seen, done = [anonymous_bytes()], threading.Event()

    def watch():
        while not done.wait(0.001):
            seen.append(anonymous_bytes())

    (watcher := threading.Thread(target=watch)).start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(seen) - seen[0]
