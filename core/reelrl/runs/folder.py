"""Read and write a run folder: its status, settings, metrics, log and trajectories."""

import errno
import json
import logging
import math
import os
import shlex
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from reelrl.config import Settings, masked_settings
from reelrl.config.yaml_text import dump_yaml
from reelrl.errors import InputError, Interrupted, brief, printable
from reelrl.files import read_json, sweep_partials, write_json, write_text
from reelrl.masking import mask, mask_options
from reelrl.runs.liveness import RUN_LOCK, heartbeat, lock_for_writing
from reelrl.runs.provenance import included_fixes, machine, source_digest, versions

Metrics = dict[str, Any]
ACCURACY = "val/accuracy"
VALIDATED = "val/questions"  # a key of every line that has a validation
NOT_REPEATABLE = ("time/", "comm/weight_bytes", "engine/")  # the metrics that differ in any run that resumes
MIRRORED = "mirror.json"  # lists what the mirror has uploaded
HISTORY_FILES = ("run.json", "config.yaml", "train.log", "metrics.jsonl", "trajectories/*.jsonl")
_CONTENTS = ("config.yaml", "metrics.jsonl", "train.log", "trajectories", "checkpoints")


def has_trained(line: Metrics) -> bool:
    """Return whether a metrics line comes from a training step, rather than from a validation alone."""
    return any(key != "step" and not key.startswith(("val/", "time/val")) for key in line)


class _QuietFileHandler(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(mask(super().format(record)))

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed log write. On a full disk, the run's next write reports the error once."""


class RunFolder:
    """A RunFolder knows the layout of `run.dir`, and reads and writes the files in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.log = path / "train.log"
        self._record = path / "run.json"
        self._metrics = path / "metrics.jsonl"
        self._trajectories = path / "trajectories"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other processes, keep its heartbeat, and delete files left by interrupted writes.

        The kernel releases the lock even if this process is killed.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / RUN_LOCK).open("w+") as lock:
            try:
                lock_for_writing(lock)
            except BlockingIOError as error:
                raise InputError(f"another process is training in {self.path}; stop it, or change run.dir") from error
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # some cluster file systems
                    raise
            for folder in (self.path, self.checkpoints, self._trajectories):
                sweep_partials(folder, is_ours=True)
            with heartbeat(self.path):
                yield

    def record(self) -> dict[str, Any] | None:
        """Return the content of `run.json`, or None if no run has started here."""
        if self._record.exists():
            return read_json(self._record)
        if taken := [name for name in _CONTENTS if (self.path / name).exists()]:
            raise InputError(f"{self.path} holds {taken[0]} but no run.json, so it is not a run; change run.dir")
        return None

    @contextmanager
    def running(self, job: str, settings: Settings, digests: dict[str, str]) -> Iterator[None]:
        """Write `run.json` and `config.yaml`, log to `train.log`, and record how the block ends as the run's status."""
        resolved = masked_settings(settings)
        self._running = record = {
            "job": job,
            "command": mask_options(sys.argv),
            "launch": mask_options(shlex.split(os.environ.get("REELRL_LAUNCH", ""))),  # from a launch command
            "versions": versions(),
            "machine": machine(),
            "digests": {"source": source_digest(), **digests},
            "fixes": included_fixes(),
            "settings": resolved,
        }
        write_json(self._record, {"status": "running", **record})
        write_text(self.path / "config.yaml", dump_yaml(resolved))
        log, handler = logging.getLogger("reelrl"), _QuietFileHandler(self.log, encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            yield
        except BaseException as error:
            status = "interrupted" if isinstance(error, Interrupted | KeyboardInterrupt) else "failed"
            self.set_status(status, brief(error))
            raise
        else:
            write_json(self._record, {"status": "finished", **record})
        finally:
            log.removeHandler(handler)
            with suppress(OSError):
                handler.close()

    def set_status(self, status: str, reason: str) -> None:
        """Record why the run stopped. Write errors are ignored, so that they can't hide the original error."""
        with suppress(OSError):
            with self.log.open("a", encoding="utf-8") as file:
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {status}: {mask(reason)}\n")
            write_json(self._record, {"status": status, "reason": reason, **self._running})

    def metrics(self, skip_damaged: bool = False) -> list[Metrics]:
        """Return the lines of `metrics.jsonl`, without a partial last line left by a killed process.

        With `skip_damaged`, a line that is not JSON comes back empty.
        """
        found: list[Metrics] = []
        for line in self._metrics.read_bytes().split(b"\n")[:-1] if self._metrics.exists() else ():
            try:
                found.append(json.loads(line))
            except ValueError as error:
                if not skip_damaged:
                    raise InputError(f"{self._metrics} line {len(found) + 1} is not JSON; remove that line") from error
                found.append({})
        return found

    def metrics_stamp(self) -> tuple[int, int]:
        """Return the size and modification time of `metrics.jsonl`, to detect changes cheaply."""
        facts = self._metrics.stat() if self._metrics.exists() else None
        return (facts.st_size, facts.st_mtime_ns) if facts else (0, 0)

    def append_metrics(self, metrics: Metrics) -> None:
        """Append a line to `metrics.jsonl`, and flush it to disk."""
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_json_line(metrics))
            file.flush()
            os.fsync(file.fileno())

    def trajectory_path(self, split: str, step: int) -> Path:
        """Return the trajectory file of one step. `split` is `train` or `val`."""
        return self._trajectories / f"{split}_{step:06d}.jsonl"

    def write_trajectories(self, split: str, step: int, lines: Iterable[str]) -> None:
        write_text(self.trajectory_path(split, step), "".join(lines))

    def rewind(self, step: int) -> None:
        """Delete the metrics and trajectories of all steps after `step`, which a resumed run will repeat."""
        write_text(self._metrics, "".join(_json_line(metrics) for metrics in self.metrics() if metrics["step"] <= step))
        for path in self._trajectories.glob("*_" + "[0-9]" * 6 + "*.jsonl"):
            if int(path.stem.rpartition("_")[2]) > step:
                path.unlink()

    def replace_last_metrics(self, metrics: Metrics) -> None:
        write_text(self._metrics, "".join(map(_json_line, [*self.metrics()[:-1], metrics])))


def _json_line(metrics: Metrics) -> str:
    """Serialize metrics. JSON has no NaN, so a value that is not finite is written as null."""
    finite = {key: value if value is not None and math.isfinite(value) else None for key, value in metrics.items()}
    return json.dumps(finite, ensure_ascii=False) + "\n"
