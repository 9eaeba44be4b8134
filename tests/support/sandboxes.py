"""What the tests of sandboxes share."""

import os
import time
from contextlib import suppress
from pathlib import Path

import pytest

from reelrl.envs.sandbox import find_program


def installed(path, name):
    """The path. Without it the test skips, and in CI fails."""
    if path and Path(path).exists():
        return str(path)
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; `make harbor` installs it")


@pytest.fixture
def bwrap():
    return installed(find_program("bwrap"), "bwrap")


def processes_with(marker):
    """The ids of this machine's processes whose command line has the marker."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(path.parent.name)] * (marker.encode() in path.read_bytes())
    return found


def eventually(condition, patience_s=30):
    """Whether the condition comes true. Only a test that fails waits this long."""
    deadline = time.monotonic() + patience_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(condition())
