"""Start the uploaders that a run's settings ask for, during training or afterwards."""

from contextlib import ExitStack

from reelrl.config import Settings
from reelrl.errors import InputError, ReelError, brief
from reelrl.runs.folder import RunFolder
from reelrl.runs.mirror import Mirror
from reelrl.runs.trackers import TRACKERS, check_tracker
from reelrl.runs.uploader import Uploader, uploading_in_background

TRACKER_WAIT_S = 60


def start_uploaders(stack: ExitStack, folder: RunFolder, settings: Settings) -> None:
    """Start the mirror and each tracker in a background thread. They finish when `stack` closes."""
    if settings.mirror.url:
        stack.enter_context(uploading_in_background(Mirror(folder, settings), settings.mirror.wait_s))
    for name in settings.run.trackers:
        stack.enter_context(uploading_in_background(TRACKERS[name](folder, settings), TRACKER_WAIT_S))


def backfill(folder: RunFolder, settings: Settings) -> list[str]:
    """Upload what the mirror and each tracker missed, and return their names."""
    uploaders: list[Uploader] = [Mirror(folder, settings)] if settings.mirror.url else []
    for name in settings.run.trackers:
        check_tracker(name)
        uploaders.append(TRACKERS[name](folder, settings))
    if not uploaders:
        raise InputError(f"{folder.path} has neither a tracker nor a mirror; add run.trackers=... or mirror.url=...")
    with folder.locked():
        for uploader in uploaders:
            try:
                uploader.catch_up()
                uploader.close()
            except Exception as error:  # third-party clients can raise anything
                raise ReelError(f"{uploader.title} failed ({brief(error)}); fix that, and run this again") from error
    return [uploader.title for uploader in uploaders]
