"""Readers that fail as real decoders do. Each leaves its process's id beside the video."""

import ctypes
import os
import re
import resource
import time

from reelrl.workers import heartbeat


def _sign(source):
    with source.with_suffix(".pids").open("a") as file:
        print(os.getpid(), file=file)


def spins(source, *_):
    """In C, holding the GIL. Workers ignore SIGTERM."""
    _sign(source)
    re.match(r"(a+)+$", "a" * 99 + "b")


def crashes(source, *_):
    _sign(source)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def swells(source, *_):
    return bytearray(2 << 30)


def crawls(source, *_):
    _sign(source)
    while True:
        heartbeat()
        time.sleep(0.01)
