"""Run a server, and kill its process group when stdin closes, which happens however the trainer exits.

This file runs as a script, with the server's command as its arguments. It passes the server's output on with its
secrets masked, because servers log their own arguments.
"""

import io
import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

GRACE_S = 5  # between SIGTERM and SIGKILL


def copy_masked(output: IO[bytes]) -> None:
    """Copy the server's output to standard output, line by line. A progress bar's carriage return ends a line too."""
    masking = runpy.run_path(str(Path(__file__).parents[2] / "masking.py"))  # reelrl need not be installed
    masking["remember_secrets"](masking["find_secrets"](sys.argv[1:]))
    for line in io.TextIOWrapper(output, encoding="utf-8", errors="replace", newline=""):
        text = line.rstrip("\r\n")
        with suppress(OSError):  # a full disk must not stall the server
            os.write(1, (masking["mask_options"](text) + line[len(text) :]).encode())


def main() -> int:
    """Supervise the command, and return its exit code."""
    should_stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: should_stop.set())
    try:
        child = subprocess.Popen(
            sys.argv[1:],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        print(error, file=sys.stderr)
        return 1

    def wait_for_eof() -> None:
        os.read(0, 1)
        should_stop.set()

    threading.Thread(target=wait_for_eof, daemon=True).start()
    (copier := threading.Thread(target=copy_masked, args=(child.stdout,), daemon=True)).start()
    while child.poll() is None and not should_stop.wait(0.1):
        pass
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGTERM)
        child.wait(GRACE_S)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    copier.join(GRACE_S)  # the trainer reads the last error as soon as we exit
    return child.wait()


if __name__ == "__main__":
    sys.exit(main())
