"""End this rank when another has failed or fallen silent, even from inside a collective that would never return."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from reelrl.errors import print_json_error

BEAT_S = 1.0
JOIN_S = 1800.0  # for a rank's first sign of life
GRACE_S = 5.0  # for the main thread to come to the same end by itself
LOST = (
    "a rank ended without a word, as when it is killed or runs out of memory; see each node's log, and run this again"
)


class Watchdog:
    """Each rank counts up in the rendezvous store, and watches the next one's count and a shared reason to stop."""

    def __init__(self, store: Any, rank: int, size: int, silence_s: float, on_abort: Sequence[Callable[[str], None]]):
        self._store, self._rank, self._next = store, rank, (rank + 1) % size
        self._silence_s, self._on_abort, self._closed = silence_s, on_abort, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def report(self, reason: str) -> str:
        """Tell all ranks to stop, and return the first reason that any rank has given."""
        with suppress(RuntimeError):  # the store has gone with its host
            return str(self._store.compare_set("failure", "", reason).decode())
        return reason

    def close(self) -> None:
        self._closed.set()
        self._thread.join(BEAT_S)

    def _watch(self) -> None:
        if (reason := self._wait_for_failure()) and not self._closed.wait(GRACE_S):
            print(f"error: {reason}", file=sys.stderr, flush=True)
            print_json_error(reason)
            try:
                for call in self._on_abort:
                    call(reason)
            finally:
                os._exit(1)

    def _wait_for_failure(self) -> str | None:
        # Silence is counted in this rank's own beats. A clock would also count a pause of the whole job.
        count, silent_s = 0, 0.0
        try:
            while not self._closed.wait(BEAT_S):
                self._store.add(f"beats/{self._rank}", 1)
                if self._store.check(["failure"]):
                    return str(self._store.get("failure").decode())
                if (now := self._store.add(f"beats/{self._next}", 0)) != count:
                    count, silent_s = now, 0.0
                elif (silent_s := silent_s + BEAT_S) > (allowed := self._silence_s if count else JOIN_S):
                    silent = f"rank {self._next} has been silent for {allowed:g} s"
                    return self.report(f"{silent}; check its node, and run this again")
        except RuntimeError:
            return LOST
        return None
