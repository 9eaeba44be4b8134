"""Turn SIGTERM and SIGINT into a stop at a point where the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from reelrl.errors import Interrupted


class StopSignal:
    """A StopSignal holds a signal back until the run reaches work that may be dropped."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._at_once = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Make a signal wait for the next `interruptible` block. A second Ctrl-C does not wait."""
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal raise at once, in work that changes no weights."""
        self._at_once = True
        try:
            if self._received:
                raise Interrupted(self._received)
            yield
        finally:
            self._at_once = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        if self._at_once:
            self._at_once = False
            raise Interrupted(number)
