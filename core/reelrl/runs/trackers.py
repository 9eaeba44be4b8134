"""Weights & Biases and TensorBoard. Both read `metrics.jsonl`, so that whatever one has missed is sent later."""

import netrc
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from typing import Any
from urllib.parse import urlsplit

from reelrl.config import Settings
from reelrl.errors import InputError, require_extra
from reelrl.files import write_text
from reelrl.runs.folder import Metrics, RunFolder


class Tracker(ABC):
    title: str

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._next: int | None = None  # the first step that it lacks, once it is open
        self._read: tuple[int, int] | None = None  # the stamp of the metrics that it has all of
        self.remedy = f"run: reelrl backfill {folder.path}"

    def catch_up(self) -> None:
        if self._next is None:
            self._next = self._open()
        if (stamp := self._folder.metrics_stamp()) == self._read:
            return
        for line in self._folder.metrics():
            if line["step"] >= self._next:
                self._send(line["step"], {k: v for k, v in line.items() if k != "step" and v is not None})
                self._next = line["step"] + 1
        self._read = stamp

    @abstractmethod
    def _open(self) -> int: ...

    @abstractmethod
    def _send(self, step: int, values: Metrics) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class Wandb(Tracker):
    title = "Weights & Biases"

    def _open(self) -> int:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if not (name := self._folder.path / "wandb" / "id").exists():
            write_text(name, uuid.uuid4().hex[:16])
        run = self._settings.run
        self._run: Any = wandb.init(
            dir=self._folder.path,
            id=name.read_text().strip(),
            resume=None if _is_offline() else "allow",
            reinit="create_new",
            project=os.environ.get("WANDB_PROJECT", run.project),
            name=run.experiment,
            config=self._settings.model_dump(mode="json"),
            settings=wandb.Settings(console="off", quiet=True, save_code=False),
        )
        return int(self._run.step)

    def _send(self, step: int, values: Metrics) -> None:
        self._run.log(values, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


class TensorBoard(Tracker):
    title = "TensorBoard"

    def _open(self) -> int:
        """It starts afresh, since a resumed run may have taken steps back."""
        from tensorboard.summary import Writer

        shutil.rmtree(path := self._folder.path / "tensorboard", ignore_errors=True)
        self._writer = Writer(str(path))
        return 0

    def _send(self, step: int, values: Metrics) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


TRACKERS: dict[str, type[Tracker]] = {"wandb": Wandb, "tensorboard": TensorBoard}


def check_tracker(name: str) -> None:
    """Without the network: that it is installed, and has a key if it needs one."""
    require_extra(name, "run.trackers", name)
    if name == "wandb" and not _is_offline() and not _has_key():
        raise InputError("Weights & Biases has no key; set WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline")


def _is_offline() -> bool:
    return os.environ.get("WANDB_MODE", "online") in ("offline", "dryrun", "disabled")


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "//api.wandb.ai")).netloc
    try:
        return netrc.netrc(os.environ.get("NETRC")).authenticators(host) is not None
    except (OSError, netrc.NetrcParseError):
        return False
