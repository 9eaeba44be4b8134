"""Start the worker in Harbor's own Python, and hand it trials."""

import asyncio
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from anyio.from_thread import start_blocking_portal

from reelrl.config.schema import HarborSettings
from reelrl.envs.harbor.messages import Outcome, Request
from reelrl.errors import InputError

CLEANUP_S = 60  # after which the worker goes on cleaning up by itself
_START = Path(__file__).parent / "worker" / "start.py"
_OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_DISABLE_TELEMETRY": "1"}
_LOOPBACK = "127.0.0.1,localhost,::1"


def find_python(settings: HarborSettings) -> Path:
    """Return the interpreter in `harbor.python`, or else the one that `make harbor` has set up."""
    if settings.python:
        places = [os.path.expanduser(settings.python)]  # noqa: PTH111
    else:
        checkout = Path(__file__).parents[4]
        places = [f"{sys.prefix}/harbor", ".venv/harbor", f"{checkout}/.venv/harbor"]
    if found := next(filter(None, (shutil.which(p) or shutil.which(f"{p}/bin/python") for p in places)), None):
        return Path(found).absolute()
    if settings.python:
        raise InputError(f"harbor.python: {places[0]} is neither a python nor an environment with one; give Harbor's")
    raise InputError("Harbor tasks need Harbor, in a Python of its own; run `make harbor`, or set harbor.python")


def trial_name(task: Path, suffix: object) -> str:
    """Return a name that no other trial has, and that is valid in the names of pods and Compose projects."""
    stem = re.sub(r"[^a-z0-9]+", "-", task.name.lower())[:24].strip("-") or "task"
    return f"{stem}-{suffix}-{secrets.token_hex(4)}"


class TrialRunner:
    """A TrialRunner keeps one worker, which forks a process for each trial. It replaces a worker that has died."""

    def __init__(self, settings: HarborSettings) -> None:
        self._python = find_python(settings)
        kubeconfig = Path(settings.kubeconfig).expanduser().absolute() if settings.kubeconfig else None
        if kubeconfig and not kubeconfig.is_file():
            raise InputError(f"harbor.kubeconfig: {kubeconfig} does not exist; give the cluster's kubeconfig file")
        self._request = Request(
            settings.agent,
            settings.agent_kwargs,
            settings.chosen_sandbox,
            settings.sandbox_kwargs,
            str(kubeconfig) if kubeconfig else None,
            settings.namespace,
            settings.agent_timeout_s,
            settings.trial_timeout_s,
        )
        self._connections = set[socket.socket]()
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115  # Harbor keeps each trial's log in its folder
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), _LOOPBACK]))
        path = os.pathsep.join([str(self._python.parent), os.environ.get("PATH", os.defpath)])
        with theirs:
            self.worker = subprocess.Popen(
                [self._python, _START, str(theirs.fileno()), self._request.sandbox],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._output,
                env=os.environ | _OFFLINE | {"PATH": path, "no_proxy": no_proxy, "NO_PROXY": no_proxy},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a signal to the trainer's group must leave it time to clean up
            )

    async def run(self, **fields: Any) -> Outcome:
        """Send a Request with these fields, and return its outcome. Cancelling this ends the trial."""
        if self.worker.poll() is not None:
            self._control.close()
            self._start()
        loop, (connection, theirs), line = asyncio.get_running_loop(), socket.socketpair(), b""
        self._connections.add(connection)
        try:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            connection.setblocking(False)
            await loop.sock_sendall(connection, replace(self._request, **fields).encode())
            while not line.endswith(b"\n") and (received := await loop.sock_recv(connection, 1 << 16)):
                line += received
        except ConnectionError:
            pass
        finally:
            self._connections.discard(connection)
            connection.close()
        return Outcome.decode(line) if line.endswith(b"\n") else Outcome({}, "WorkerDied", self._last_output())

    def _last_output(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        lines = os.pread(self._output.fileno(), 600, max(0, size - 600)).decode(errors="replace").strip().splitlines()
        return f"its last output was: {lines[-1]}" if lines else "it left no message"

    def check(self, **fields: Any) -> str:
        """Describe the agent and the sandbox, or raise InputError if they can't be used."""
        with start_blocking_portal() as portal:  # the caller's thread may have an event loop, as in a notebook
            outcome = portal.call(partial(self.run, **fields))
        if outcome.exception == "WorkerDied":
            raise InputError(
                f"{self._python} can't run Harbor ({outcome.message}); run `make harbor`, or correct harbor.python"
            )
        if outcome.exception:
            raise InputError(outcome.message)
        return outcome.message

    def close(self) -> None:
        """End the trials that still run, and wait until their sandboxes are gone."""
        for connection in (*self._connections, self._control):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        with suppress(subprocess.TimeoutExpired):
            self.worker.wait(CLEANUP_S)
        self._control.close()
        self._output.close()
