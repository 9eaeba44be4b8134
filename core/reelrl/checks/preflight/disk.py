"""Check that a run's checkpoints, and the weights for its servers, can be written and fit on the disk."""

import math
import os
import shutil
import tempfile
from pathlib import Path

from reelrl.checks.preflight.planned_run import PlannedRun
from reelrl.checks.preflight.sizes import FLOAT32, ModelSizes, size_text
from reelrl.engines.servers.weight_sync import weights_folder
from reelrl.errors import ReelError
from reelrl.runs.checkpoint import list_checkpoints
from reelrl.trainer.backend import STATE


def disk(run: PlannedRun) -> str:
    """Check the free space against the most checkpoints that will exist at one time."""
    settings, sizes, train = run.settings, ModelSizes(run), run.settings.train
    each = sizes.models * (sizes.trained * len(STATE) * FLOAT32 + sizes.error_feedback * sizes.replicas)
    saves = math.ceil(train.steps / (train.save_freq or train.steps))
    present = list_checkpoints(settings.run.folder / "checkpoints")
    # The oldest checkpoint is deleted only after the newest has been written.
    more = max(1, min(saves, train.keep_checkpoints + 1 if train.keep_checkpoints else saves) - len(present))
    needs: dict[str, tuple[Path, float]] = {"run.dir": (settings.run.folder, each * more)}
    writes_weights = settings.server.transport != "broadcast" and not settings.server.receiver
    if settings.rollout.engine != "embedded" and writes_weights:
        needs["server.weights_dir"] = weights_folder(settings), sizes.model_bytes
    by_disk: dict[int, float] = {}
    for key, (folder, needed) in needs.items():
        existing = _probe(key, folder)
        device = existing.stat().st_dev
        needed = by_disk[device] = by_disk.get(device, 0) + needed
        if needed > (free := shutil.disk_usage(existing).free):
            raise ReelError(
                f"{folder} needs {size_text(needed)}, and has {size_text(free)} free; make room, change {key}, "
                "or lower train.keep_checkpoints"
            )
    return f"{size_text(each)} for each checkpoint, and room for {more} more"


def _probe(key: str, folder: Path) -> Path:
    """Write a temporary file in the folder, or in its nearest parent that exists, and return that folder."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as probe:
            probe.write(b"reelrl")
    except OSError as error:
        raise ReelError(f"{folder} can't be written ({error.strerror}); change {key}") from error
    return existing
