"""Environment servers on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
os.environ.update(QUIET)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_for(process, port):
    while process.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.1)
    raise AssertionError("the server did not start")


class Toy:
    def __init__(self, sessions):
        self.port, self._sessions = free_port(), sessions
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        script = Path(__file__).with_name("toy_environment.py")
        self.process = subprocess.Popen([sys.executable, script, str(self.port), str(self._sessions)])
        wait_for(self.process, self.port)
        return self

    __enter__ = start

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


@contextmanager
def served(*arguments):
    """The URL of `reelrl serve-env`."""
    command = [sys.executable, "-m", "reelrl", "serve-env", "--port=0", *map(str, arguments)]
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": path}) as server:
        try:
            yield server.stdout.readline().strip().removeprefix("env.url=")
        finally:
            server.terminate()
