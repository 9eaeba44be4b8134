"""Check the experiment trackers, the mirror's bucket, and Harbor with its sandboxes."""

from reelrl.checks.preflight.planned_run import PlannedRun, PreflightWarning
from reelrl.errors import InputError, ReelError
from reelrl.runs.bucket import Bucket
from reelrl.runs.checkpoint import list_checkpoints
from reelrl.runs.trackers import check_tracker


def trackers(run: PlannedRun) -> str:
    """Check that each tracker that is on is installed and has its key."""
    try:
        for name in run.settings.run.trackers:
            check_tracker(name)
    except InputError as error:
        raise PreflightWarning(str(error)) from error
    return ", ".join(run.settings.run.trackers) or "none is on"


def harbor(run: PlannedRun) -> str:
    """Check Harbor's Python, the agent and the sandbox. For Kubernetes, that is its namespace and permissions."""
    return run.data.harbor.check() if run.data.harbor else "the data has no Harbor tasks"


def mirror(run: PlannedRun) -> str:
    """Check that a small file can be written to the bucket and read back."""
    if not run.settings.mirror.url:
        return "none is set"
    bucket = Bucket(run.settings)
    try:
        bucket.probe()
    except ReelError as error:
        if list_checkpoints(run.settings.run.folder / "checkpoints"):  # an outage must not keep a run from resuming
            raise PreflightWarning(str(error)) from error
        raise
    return f"wrote and read a probe in {bucket.url}"
