"""Checks on the trackers and the mirror."""

from reelrl.checks.preflight.subject import Doubt, Subject
from reelrl.errors import InputError, ReelError
from reelrl.runs.bucket import Bucket
from reelrl.runs.checkpoint import list_checkpoints
from reelrl.runs.trackers import check_tracker


def trackers(subject: Subject) -> str:
    try:
        for name in subject.settings.run.trackers:
            check_tracker(name)
    except InputError as error:
        raise Doubt(str(error)) from error
    return ", ".join(subject.settings.run.trackers) or "none is on"


def mirror(subject: Subject) -> str:
    if not subject.settings.mirror.url:
        return "none is set"
    bucket = Bucket(subject.settings)
    try:
        bucket.probe()
    except ReelError as error:
        if list_checkpoints(subject.settings.run.folder / "checkpoints"):  # an outage must not keep a run from resuming
            raise Doubt(str(error)) from error
        raise
    return f"wrote and read a probe in {bucket.url}"
