"""Work that follows a run from a thread, so that neither its failures nor its waits reach the training."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from reelrl.errors import brief

POLL_S, LONGEST_PAUSE_S = 1.0, 300.0
log = logging.getLogger(__name__)


class Follower(Protocol):
    title: str
    remedy: str  # for when it is still behind at the end

    def catch_up(self) -> None:
        """Take all that the run's folder has gained. After an error it is called again."""
        ...

    def close(self) -> None: ...


@contextmanager
def following(follower: Follower, wait_s: float) -> Iterator[None]:
    """At the end it gets one more try, for at most `wait_s`."""
    ending, done = threading.Event(), threading.Event()

    def follow() -> None:
        pause = POLL_S
        while True:
            is_last = ending.is_set()
            try:
                follower.catch_up()
                if is_last:
                    follower.close()
                    done.set()
                pause = POLL_S
            except Exception as error:  # other people's clients raise anything
                if pause == POLL_S or is_last:
                    log.warning(f"{follower.title} failed ({brief(error)}); the run goes on")
                pause = min(2 * pause, LONGEST_PAUSE_S)
            if is_last:
                return
            ending.wait(pause)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ending.set()
        thread.join(wait_s)
        if not done.is_set():
            log.warning(f"{follower.title} is behind the run; {follower.remedy}")
