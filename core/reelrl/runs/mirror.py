"""Upload a run's checkpoints and history to a bucket, and restore them into a run folder that has lost them."""

import logging
import math
import re
from contextlib import ExitStack, suppress
from io import BytesIO
from pathlib import Path

from reelrl.config import Settings
from reelrl.config.masked import masked_content, remember_recorded_secrets
from reelrl.errors import ReelError
from reelrl.files import atomic, read_json, write_json
from reelrl.release.apply_fixes import stays_inside
from reelrl.runs.bucket import Bucket, CorruptObject
from reelrl.runs.checkpoint import NAME, STATE, Checkpoint, list_checkpoints, step_of
from reelrl.runs.folder import HISTORY_FILES, MIRRORED, RunFolder

log = logging.getLogger(__name__)


class Mirror:
    """A Mirror keeps a copy of a run folder in a bucket, and records in `mirror.json` what it has uploaded."""

    title = "the mirror"

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._folder, self._bucket = folder, Bucket(settings)
        self.remedy = f"the checkpoints are still here; run: reelrl backfill {folder.path}"
        self._record = folder.path / MIRRORED
        remember_recorded_secrets(folder.path / "run.json")
        record = read_json(self._record) if self._record.exists() else {}
        record = record if record.get("url") == self._bucket.url else {}
        self._steps: list[int] = record.get("steps", [])
        self._uploaded: dict[str, list[int]] = record.get("history", {})  # each file's size and modification time

    def catch_up(self) -> None:
        """Upload the checkpoints that the bucket lacks, newest first, since a resumed run needs that one."""
        while waiting := [p for p in list_checkpoints(self._folder.checkpoints) if step_of(p) not in self._steps]:
            self._upload_history()
            with suppress(FileNotFoundError):  # it was pruned in the meantime
                self._upload_checkpoint(waiting[-1])

    def close(self) -> None:
        """Upload the final status, metrics and trajectories."""
        self._upload_history()

    def _upload_checkpoint(self, path: Path) -> None:
        name, state = f"checkpoints/{path.name}", masked_content(path / STATE)
        with ExitStack() as stack:  # open files stay readable if the checkpoint is pruned
            digests = Checkpoint.read(path).files
            files = {file: stack.enter_context((path / file).open("rb")) for file in digests}
            self._bucket.remove(f"{name}/{STATE}")
            for file, content in files.items():
                self._bucket.put(f"{name}/{file}", content, digests[file])
        self._bucket.put(f"{name}/{STATE}", BytesIO(state))
        self._steps = sorted([*self._steps, step_of(path)])
        self._save_record()
        log.info(f"mirrored step {step_of(path)} to {self._bucket.url}")

    def _upload_history(self) -> None:
        for path in (path for pattern in HISTORY_FILES for path in sorted(self._folder.path.glob(pattern))):
            name, facts = str(path.relative_to(self._folder.path)), path.stat()
            if not path.name.startswith(".") and self._uploaded.get(name) != [facts.st_size, facts.st_mtime_ns]:
                self._bucket.put(name, BytesIO(masked_content(path)))
                self._uploaded[name] = [facts.st_size, facts.st_mtime_ns]
        self._save_record()

    def _save_record(self) -> None:
        write_json(self._record, {"url": self._bucket.url, "steps": self._steps, "history": self._uploaded})

    def restore(self, at_most: float = math.inf) -> None:
        """Download the newest intact checkpoint up to a step, and the history, unless the folder has a checkpoint.

        `state.json` is uploaded last, so a checkpoint without it is incomplete and is ignored.
        """
        if list_checkpoints(self._folder.checkpoints):
            return
        names = [name for name in self._bucket.names() if stays_inside(name)]
        complete = [found[1] for name in names if (found := re.fullmatch(rf"checkpoints/({NAME})/{STATE}", name))]
        complete = [name for name in complete if step_of(name) <= at_most]
        for name in sorted(complete, key=step_of, reverse=True):
            try:
                return self._download(
                    name, [n for pattern in HISTORY_FILES for n in names if Path("/", n).match(f"/{pattern}")]
                )
            except CorruptObject as error:
                log.warning(f"{error}; trying an earlier checkpoint")
        if complete:
            raise ReelError(f"{self._bucket.url} has no intact checkpoint; to start afresh, change run.experiment")

    def _download(self, checkpoint: str, history: list[str]) -> None:
        log.info(f"fetching {checkpoint} from {self._bucket.url}")
        for name in history:
            self._bucket.get(name, self._folder.path / name)
        self._folder.rewind(step_of(checkpoint))
        with atomic(self._folder.checkpoints / checkpoint) as scratch:  # last, so an interrupted download restarts
            self._bucket.get(f"checkpoints/{checkpoint}/{STATE}", scratch / STATE)
            for file, digest in Checkpoint.read(scratch).files.items():
                name = f"checkpoints/{checkpoint}/{file}"
                if not stays_inside(file) or self._bucket.get(name, scratch / file) != digest:
                    raise CorruptObject(f"{self._bucket.url}/{name} is damaged")
        self._steps, self._uploaded = [step_of(checkpoint)], {}
        self._save_record()
