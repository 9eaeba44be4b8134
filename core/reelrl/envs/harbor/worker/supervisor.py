"""Run each trial in a process of its own, and clean up after it however it ends.

Harbor and LiteLLM take seconds to import, so one worker imports them and forks for each connection that the trainer
hands it. That child supervises the trial, which runs in a further child. It runs none of the agent's code, so it can
always end the trial: at its time limit, or when the connection closes, as it does even if the trainer is killed.
"""

import asyncio
import gc
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from reelrl.envs.harbor.messages import Outcome, Request
from reelrl.envs.harbor.worker import sandboxes, trial

GRACE_S = 5  # for a cancelled trial to stop its own sandbox


def serve(descriptor: int, sandbox: str) -> None:
    """Take connections from the trainer until it closes this socket, and then wait for the trials to be cleaned up."""
    control = socket.socket(fileno=descriptor)
    sandboxes.preload(sandbox)
    gc.freeze()  # so that the children's collections don't copy the pages that they share
    while received := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=received[0]) as connection:
            connection.set_inheritable(False)
            _fork(partial(_answer, connection), control)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)  # tearing the libraries down would take another second


def _fork(function: Callable[[], None], *unused: socket.socket) -> int:
    """Run the function in a child that leads its own process group, and return the child's id."""
    if child := os.fork():
        with suppress(OSError):  # both set the group, so that it exists whichever runs first
            os.setpgid(child, child)
        return child
    try:
        os.setpgid(0, 0)
        for each in unused:
            each.close()
        function()
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(0)


def _answer(connection: socket.socket) -> None:
    if not (line := connection.makefile("rb").readline()).endswith(b"\n"):
        return
    signal.signal(signal.SIGTERM, lambda *_: None)  # a job scheduler sends it to all, and this has to clean up
    try:
        outcome = _supervise(Request.decode(line), connection)
    except Exception as error:
        outcome = trial.failure(error)
    with suppress(OSError):
        connection.sendall(outcome.encode())


def _supervise(request: Request, connection: socket.socket) -> Outcome:
    """Run the request in a child, and return its outcome once nothing of it is left."""
    limit_s = trial.time_limit(request)
    scratch, (ours, theirs) = tempfile.mkdtemp(prefix="trial-"), socket.socketpair()
    child = _fork(partial(_run, request, theirs, scratch), connection, ours)
    theirs.close()
    try:
        line = _first_line(ours, limit_s, connection)
        if is_cut_short := line is None:
            ours.shutdown(socket.SHUT_WR)
            _first_line(ours, GRACE_S)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        shutil.rmtree(scratch, ignore_errors=True)
    if line:
        outcome = Outcome.decode(line)
    elif is_cut_short:
        outcome = Outcome({}, "TrialTimeout", f"it was killed after {limit_s:g} s, its harbor.trial_timeout_s")
    else:
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        outcome = Outcome({}, "TrialCrash", f"its process {ending}")
    if request.task and outcome.exception:
        try:
            sandboxes.remove_leftovers(request)
        except Exception as error:
            left = f"{outcome.problem}; its sandbox may be left ({trial.failure(error).problem})"
            print(f"{request.folder}: {left}", file=sys.stderr)
            return Outcome({}, "CleanupError", left)
    return outcome


def _first_line(source: socket.socket, limit_s: float, *others: socket.socket) -> bytes | None:
    """Return the source's line, or b"" if it closed. Return None if the time is up, or one of the `others` closes."""
    if source not in select.select([source, *others], [], [], limit_s)[0]:
        return None
    line = source.makefile("rb").readline()
    return line if line.endswith(b"\n") else b""


def _run(request: Request, supervisor: socket.socket, scratch: str) -> None:
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    loop = asyncio.new_event_loop()
    task = loop.create_task(trial.run(request) if request.task else trial.check(request))

    def cancel_on_close() -> None:
        """End the trial when the supervisor asks for that, or dies."""
        with suppress(OSError):
            supervisor.recv(1)
        loop.call_soon_threadsafe(task.cancel)
        time.sleep(GRACE_S)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=cancel_on_close, daemon=True).start()
    try:
        outcome = loop.run_until_complete(task)
    except BaseException as error:  # which includes a cancellation, and an agent's `sys.exit`
        traceback.print_exc()
        outcome = trial.failure(error)
    with suppress(OSError):
        supervisor.sendall(outcome.encode())
