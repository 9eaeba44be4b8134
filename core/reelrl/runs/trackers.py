"""Log metrics to Weights & Biases and TensorBoard. Both read `metrics.jsonl`, so missed steps can be sent later."""

import os
import shutil
import sys
import uuid
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from reelrl.config import Settings, masked_settings
from reelrl.errors import InputError, require_extra
from reelrl.files import first_validation_error, write_text
from reelrl.masking import mask_options
from reelrl.runs.folder import Metrics, RunFolder


class Tracker(ABC):
    """A Tracker is an uploader that copies each line of `metrics.jsonl` to an experiment tracker."""

    title: str

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._next_step: int | None = None  # the first step not logged yet; None until the tracker is opened
        self._logged_stamp: tuple[int, int] | None = None  # of `metrics.jsonl`, when it was last logged in full
        self.remedy = f"run: reelrl backfill {folder.path}"

    def catch_up(self) -> None:
        """Log the steps that the tracker does not have yet."""
        if self._next_step is None:
            self._next_step = self._open()
        if (stamp := self._folder.metrics_stamp()) == self._logged_stamp:
            return
        for line in self._folder.metrics():
            if line["step"] >= self._next_step:
                self._log(line["step"], {k: v for k, v in line.items() if k != "step" and v is not None})
                self._next_step = line["step"] + 1
        self._logged_stamp = stamp

    @abstractmethod
    def _open(self) -> int:
        """Start the client, and return the first step that it needs."""

    @abstractmethod
    def _log(self, step: int, values: Metrics) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class Wandb(Tracker):
    """This tracker logs to Weights & Biases, under one run id across resumes."""

    title = "Weights & Biases"

    def _open(self) -> int:
        is_offline = _is_offline(_wandb_settings())
        import wandb

        if not (name := self._folder.path / "wandb" / "id").exists():
            write_text(name, uuid.uuid4().hex[:16])
        run = self._settings.run
        self._run: Any = wandb.init(
            dir=self._folder.path,
            id=name.read_text().strip(),
            resume=None if is_offline else "allow",
            reinit="create_new",
            project=os.environ.get("WANDB_PROJECT", run.project),
            name=run.experiment,
            config=masked_settings(self._settings),
            # Its metadata quotes the command line.
            settings=wandb.Settings(
                console="off", quiet=True, save_code=False, x_disable_meta=mask_options(sys.argv) != sys.argv
            ),
        )
        return int(self._run.step)

    def _log(self, step: int, values: Metrics) -> None:
        self._run.log(values, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


class TensorBoard(Tracker):
    """This tracker writes event files to the run's `tensorboard/` folder."""

    title = "TensorBoard"

    def _open(self) -> int:
        """Rewrite the event files from step 0, because a resumed run may have discarded steps."""
        from tensorboard.summary import Writer

        shutil.rmtree(path := self._folder.path / "tensorboard", ignore_errors=True)
        self._writer = Writer(str(path))
        return 0

    def _log(self, step: int, values: Metrics) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


TRACKERS: dict[str, type[Tracker]] = {"wandb": Wandb, "tensorboard": TensorBoard}


def check_tracker(name: str) -> None:
    """Check, without using the network, that the tracker is installed and has an API key if it needs one."""
    require_extra(name, "run.trackers", name)
    if name == "wandb" and not _is_offline(settings := _wandb_settings()) and not _has_key(settings):
        raise InputError("Weights & Biases has no key; set WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline")


def _wandb_settings() -> Any:
    """Return wandb's settings, from its variables and the files that `wandb login` and `wandb offline` write."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    settings = wandb.Settings(settings_system=str(folder / "settings"), quiet=True)
    try:
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
    except ValidationError as error:
        key, message = first_validation_error(error)
        raise InputError(f"Weights & Biases refuses its setting {key} ({message}); check WANDB_{key.upper()}") from None
    return settings


def _is_offline(settings: Any) -> bool:
    return settings.mode in ("offline", "dryrun", "disabled")


def _has_key(settings: Any) -> bool:
    """Return whether wandb finds a key. It alone knows under which host names a login may be stored."""
    from wandb.errors import AuthenticationError
    from wandb.sdk.lib.wbauth import read_netrc_auth

    try:
        return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))
    except AuthenticationError:  # there is a key, and wandb says what is wrong with it when it logs in
        return True
