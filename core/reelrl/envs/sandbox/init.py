"""This script is process 1 in a sandbox. It starts the commands that the host sends, and limits their memory.

Commands can't signal or trace it. It exits when the host's socket closes, and the kernel then ends every process in
the sandbox. It imports everything at the start, because commands may change the files around it.
"""

import ctypes
import json
import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _CAPABILITY_VERSION = 1, 4, 0x20080522
_MEMORY_POLL_S = 0.1
_libc = ctypes.CDLL(None)


def leave_host_root(writable: list[str]) -> None:
    """Switch from the host's root to the sandbox's, which is `nobody` on the host, and give up all capabilities."""
    Path("/proc/sys/user/max_user_namespaces").write_text("0")
    devices = {Path(path).stat().st_dev for path in writable}
    for folder, children, _ in os.walk("/"):
        if Path(folder).stat().st_dev in devices:
            os.chown(folder, 0, 0)
        elif folder != "/dev":
            children.clear()
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    if _libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()):
        raise OSError("could not give up capabilities")
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a change of user clears it


def become_command(request_fd: int, streams: list[int], rlimits: dict[str, int]) -> NoReturn:
    """Replace this forked process with the requested command. A failure exits with 127, as it does in a shell."""
    try:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        request = json.loads(os.pread(request_fd, os.fstat(request_fd).st_size, 0))
        signal.set_wakeup_fd(-1)
        os.closerange(3, max(int(path.name) for path in Path("/proc/self/fd").iterdir()) + 1)
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        for name, value in rlimits.items():
            hard = resource.getrlimit(getattr(resource, name))[1]
            resource.setrlimit(getattr(resource, name), (value if hard < 0 else min(value, hard),) * 2)
        os.chdir(request["cwd"])
        os.execve(request["argv"][0], request["argv"], request["env"])
    except (OSError, ValueError) as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    finally:
        os._exit(127)


def limit_memory(limit: int) -> None:
    """Kill the largest processes until the others fit in `limit` bytes, as the kernel does in a container."""
    sizes = {}
    for pid in (int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit() and path.name != "1"):
        with suppress(OSError):  # it has just ended
            lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
            sizes[pid] = 1024 * sum(int(line.split()[1]) for line in lines if line.startswith((b"RssAn", b"RssSh")))
    while sum(sizes.values()) > limit:
        del sizes[largest := max(sizes, key=sizes.__getitem__)]
        with suppress(ProcessLookupError):
            os.kill(largest, signal.SIGKILL)


def report_exits(running: dict[int, socket.socket]) -> None:
    """Reap every process that has ended, orphans too, and send the host the exit codes of its commands."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if control := running.pop(ended[0], None):
                code = os.waitstatus_to_exitcode(ended[1])
                with control, suppress(OSError):
                    control.send(b"%d" % (code if code >= 0 else 128 - code))


def serve(host: socket.socket, config: dict[str, Any]) -> None:
    """Run commands until the host goes. Each comes with a socket for its exit code, and dies if the host closes it."""
    wakeup, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
    running: dict[int, socket.socket] = {}
    next_poll = 0.0
    host.send(b"ready")
    while True:
        readable = select.select([host, wakeup, *running.values()], [], [], _MEMORY_POLL_S)[0]
        for pid in [pid for pid, control in running.items() if control in readable]:
            running.pop(pid).close()
            for kill in (os.kill, os.killpg):  # it may not have its own group yet
                with suppress(ProcessLookupError):
                    kill(pid, signal.SIGKILL)
        if host in readable:
            if not (fds := socket.recv_fds(host, 1, 5)[1]):
                return
            control_fd, request_fd, *streams = fds
            if not (pid := os.fork()):
                become_command(request_fd, streams, config["rlimits"])
            running[pid] = socket.socket(fileno=control_fd)
            for fd in fds[1:]:
                os.close(fd)
        if wakeup in readable:
            wakeup.recv(4096)
            report_exits(running)
        if time.monotonic() >= next_poll:
            limit_memory(config["memory"])
            next_poll = time.monotonic() + _MEMORY_POLL_S


def main() -> None:
    """Finish setting up the sandbox, then serve the host on standard input."""
    config = json.loads(sys.argv[1])
    if os.getuid():
        leave_host_root(config["writable"])
    _libc.prctl(_PR_SET_DUMPABLE, 0)
    os.umask(0o022)
    for path, text in config["files"].items():
        Path(path).write_text(text)
        Path(path).chmod(0o755 if text.startswith("#!") else 0o644)
    serve(socket.socket(fileno=0), config)


if __name__ == "__main__":
    main()
