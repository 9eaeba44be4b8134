"""These readers fail in the ways that real decoders do. Most record their process id beside the video."""

import ctypes
import os
import re
import resource
import time

from reelrl.workers import heartbeat


def _record_pid(source):
    with source.with_suffix(".pids").open("a") as file:
        print(os.getpid(), file=file)


def spins(source, *_):
    """Spin in C while holding the GIL, which only SIGKILL or the watchdog can stop."""
    _record_pid(source)
    re.match(r"(a+)+$", "a" * 99 + "b")


def crashes(source, *_):
    _record_pid(source)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def swells(source, *_):
    return bytearray(2 << 30)


def crawls(source, *_):
    _record_pid(source)
    while True:
        heartbeat()
        time.sleep(0.01)
