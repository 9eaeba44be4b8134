"""Run a server, and kill its process group when stdin closes, which happens however the trainer exits.

This file runs as a script, with the server's command as its arguments.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_S = 5  # between SIGTERM and SIGKILL


def main() -> int:
    """Supervise the command, and return its exit code."""
    should_stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: should_stop.set())
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(error, file=sys.stderr)
        return 1

    def wait_for_eof() -> None:
        os.read(0, 1)
        should_stop.set()

    threading.Thread(target=wait_for_eof, daemon=True).start()
    while child.poll() is None and not should_stop.wait(0.1):
        pass
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGTERM)
        child.wait(GRACE_S)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    return child.wait()


if __name__ == "__main__":
    sys.exit(main())
