"""Programs that some tests need, and that `.ci/run` installs."""

import os
import shutil
import socket
from pathlib import Path

import pytest

OWN = Path(__file__).parents[2] / ".venv/programs/bin"


def program(name):
    """Its path. Without it the test skips, and in CI fails."""
    if found := shutil.which(name) or shutil.which(name, path=OWN):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; .ci/programs installs it")


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports
