"""The trackers and the mirror of a run."""

from contextlib import ExitStack

from reelrl.config import Settings
from reelrl.errors import InputError, ReelError, brief
from reelrl.runs.folder import RunFolder
from reelrl.runs.mirror import Mirror
from reelrl.runs.trackers import TRACKERS, check_tracker
from reelrl.runs.uploader import Follower, following

TRACKER_WAIT_S = 60


def follow(stack: ExitStack, folder: RunFolder, settings: Settings) -> None:
    if settings.mirror.url:
        stack.enter_context(following(Mirror(folder, settings), settings.mirror.wait_s))
    for name in settings.run.trackers:
        stack.enter_context(following(TRACKERS[name](folder, settings), TRACKER_WAIT_S))


def backfill(folder: RunFolder, settings: Settings) -> list[str]:
    """Returns their titles."""
    followers: list[Follower] = [Mirror(folder, settings)] if settings.mirror.url else []
    for name in settings.run.trackers:
        check_tracker(name)
        followers.append(TRACKERS[name](folder, settings))
    if not followers:
        raise InputError(f"{folder.path} has neither a tracker nor a mirror; add run.trackers=... or mirror.url=...")
    with folder.locked():
        for follower in followers:
            try:
                follower.catch_up()
                follower.close()
            except Exception as error:  # other people's clients raise anything
                raise ReelError(f"{follower.title} failed ({brief(error)}); mend that, and run this again") from error
    return [follower.title for follower in followers]
