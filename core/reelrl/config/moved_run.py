"""Point a run's saved settings at the place where its folder is now, after it was moved or copied."""

from collections.abc import Collection
from functools import reduce
from operator import getitem
from pathlib import Path

from pydantic import ValidationError

from reelrl.config.schema import RunSettings, Settings
from reelrl.errors import InputError
from reelrl.files import read_json

# These may name files inside the run's folder, as the demo's data does.
_PATHS = (
    *("model.path", "model.lora.adapter", "model.chat_template"),
    *("data.train", "data.val", "data.media_root", "eval.checkpoint"),
)


def follow_moved_run(settings: Settings, config: Path, overridden: Collection[str] = ()) -> Settings:
    """Return the settings with the run's folder, and the paths inside it, changed to where `config` is now.

    Nothing changes unless `config` is a run's `config.yaml` and the settings still name the folder that the run was
    last trained in. The keys in `overridden` were given by the user, and keep their values.
    """
    new = config.parent
    # A bundle's copy of a run is a record to compare with, and must never be trained in.
    is_bundled = new.resolve().parent.name == "runs" and (new.resolve().parents[1] / "index.json").is_file()
    if config.name != "config.yaml" or not (new / "run.json").is_file() or is_bundled:
        return settings
    old = _recorded_folder(new / "run.json")
    if old.resolve() == new.resolve():
        return settings

    def moved(path: str) -> str:
        inside = Path(path).expanduser().relative_to(old).parts if Path(path).expanduser().is_relative_to(old) else ()
        return str(new.joinpath(*inside)) if inside and (new / inside[0]).exists() else path

    values = settings.model_dump()
    if settings.run.folder == old and not (settings.run.dir and "run.dir" in overridden):
        values["run"]["dir"] = str(new)
    for *sections, name in (key.split(".") for key in _PATHS if key not in overridden):
        section = reduce(getitem, sections, values)
        if value := section[name]:
            section[name] = moved(value) if isinstance(value, str) else list(map(moved, value))
    return Settings.model_validate(values)


def _recorded_folder(record: Path) -> Path:
    try:
        run = read_json(record).get("settings", {}).get("run", {})
        return RunSettings(**{key: run[key] for key in ("dir", "project", "experiment") if key in run}).folder
    except (ValidationError, AttributeError, TypeError) as error:
        raise InputError(f"{record} does not say where the run was trained; restore it from its source") from error
