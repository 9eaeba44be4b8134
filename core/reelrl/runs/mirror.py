"""Copy a run's checkpoints and history to a bucket, and bring them back to a run that has none."""

import logging
import re
from contextlib import ExitStack, suppress
from io import BytesIO
from pathlib import Path

from reelrl.config import Settings
from reelrl.errors import ReelError
from reelrl.files import atomic, read_json, write_json
from reelrl.release.apply_fixes import stays_inside
from reelrl.runs.bucket import Bucket, Damaged
from reelrl.runs.checkpoint import NAME, STATE, Checkpoint, list_checkpoints, step_of
from reelrl.runs.folder import MIRRORED, RunFolder

_HISTORY = ("run.json", "config.yaml", "train.log", "metrics.jsonl", "trajectories/*.jsonl")
log = logging.getLogger(__name__)


class Mirror:
    title = "the mirror"

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._folder, self._bucket = folder, Bucket(settings)
        self.remedy = f"the checkpoints are still here; run: reelrl backfill {folder.path}"
        self._record = folder.path / MIRRORED
        record = read_json(self._record) if self._record.exists() else {}
        record = record if record.get("url") == self._bucket.url else {}
        self._steps: list[int] = record.get("steps", [])
        self._sent: dict[str, list[int]] = record.get("history", {})  # each file's size and time

    def catch_up(self) -> None:
        """The newest first: it is the one that a lost node would cost."""
        while waiting := [p for p in list_checkpoints(self._folder.checkpoints) if step_of(p) not in self._steps]:
            self._send_history()
            with suppress(FileNotFoundError):  # it has just made way for a newer one
                self._send(waiting[-1])

    def close(self) -> None:
        self._send_history()

    def _send(self, path: Path) -> None:
        name, state = f"checkpoints/{path.name}", (path / STATE).read_bytes()
        with ExitStack() as stack:  # open files outlast the pruning of their checkpoint
            digests = Checkpoint.read(path).files
            files = {file: stack.enter_context((path / file).open("rb")) for file in digests}
            self._bucket.remove(f"{name}/{STATE}")
            for file, content in files.items():
                self._bucket.put(f"{name}/{file}", content, digests[file])
        self._bucket.put(f"{name}/{STATE}", BytesIO(state))
        self._steps = sorted([*self._steps, step_of(path)])
        self._save()
        log.info(f"mirrored step {step_of(path)} to {self._bucket.url}")

    def _send_history(self) -> None:
        for path in (path for pattern in _HISTORY for path in sorted(self._folder.path.glob(pattern))):
            name, facts = str(path.relative_to(self._folder.path)), path.stat()
            if not path.name.startswith(".") and self._sent.get(name) != [facts.st_size, facts.st_mtime_ns]:
                self._bucket.put(name, BytesIO(path.read_bytes()))
                self._sent[name] = [facts.st_size, facts.st_mtime_ns]
        self._save()

    def _save(self) -> None:
        write_json(self._record, {"url": self._bucket.url, "steps": self._steps, "history": self._sent})

    def restore(self) -> None:
        """Where there is no checkpoint. One of the mirror's counts only with its `state.json`, which went last."""
        if list_checkpoints(self._folder.checkpoints):
            return
        names = [name for name in self._bucket.names() if stays_inside(name)]
        whole = [found[1] for name in names if (found := re.fullmatch(rf"checkpoints/({NAME})/{STATE}", name))]
        for name in sorted(whole, key=step_of, reverse=True):
            try:
                return self._fetch(
                    name, [n for pattern in _HISTORY for n in names if Path("/", n).match(f"/{pattern}")]
                )
            except Damaged as error:
                log.warning(f"{error}; trying an earlier checkpoint")
        if whole:
            raise ReelError(f"{self._bucket.url} has no sound checkpoint; to start afresh, change run.experiment")

    def _fetch(self, checkpoint: str, history: list[str]) -> None:
        log.info(f"fetching {checkpoint} from {self._bucket.url}")
        for name in history:
            self._bucket.get(name, self._folder.path / name)
        self._folder.rewind(step_of(checkpoint))
        with atomic(self._folder.checkpoints / checkpoint) as scratch:  # last, so that a fetch that is cut is repeated
            self._bucket.get(f"checkpoints/{checkpoint}/{STATE}", scratch / STATE)
            for file, digest in Checkpoint.read(scratch).files.items():
                name = f"checkpoints/{checkpoint}/{file}"
                if not stays_inside(file) or self._bucket.get(name, scratch / file) != digest:
                    raise Damaged(f"{self._bucket.url}/{name} is damaged")
        self._steps, self._sent = [step_of(checkpoint)], {}
        self._save()
