"""Run an uploader in a background thread, so that its failures and delays never affect training."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from reelrl.errors import brief

POLL_S, MAX_BACKOFF_S = 1.0, 300.0
log = logging.getLogger(__name__)


class Uploader(Protocol):
    """An Uploader copies what a run writes in its folder to somewhere else: a tracker or the mirror."""

    title: str  # its name in messages
    remedy: str  # shown if the upload is incomplete when the run ends

    def catch_up(self) -> None:
        """Upload everything new in the run folder. After an error it is called again, so it must be safe to retry."""
        ...

    def close(self) -> None:
        """Finish the upload, once the run has ended."""
        ...


@contextmanager
def uploading_in_background(uploader: Uploader, wait_s: float) -> Iterator[None]:
    """Poll the uploader while the block runs, with exponential backoff after errors.

    When the block ends, the uploader gets one last attempt, which is awaited for at most `wait_s`.
    """
    ending, done = threading.Event(), threading.Event()

    def poll() -> None:
        pause = POLL_S
        while True:
            is_last = ending.is_set()
            try:
                uploader.catch_up()
                if is_last:
                    uploader.close()
                    done.set()
                pause = POLL_S
            except Exception as error:  # third-party clients can raise anything
                if pause == POLL_S or is_last:
                    log.warning(f"{uploader.title} failed ({brief(error)}); training continues")
                pause = min(2 * pause, MAX_BACKOFF_S)
            if is_last:
                return
            ending.wait(pause)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ending.set()
        thread.join(wait_s)
        if not done.is_set():
            log.warning(f"{uploader.title} is behind the run; {uploader.remedy}")
