"""Carry a run's functions from outside the release's folder in the bundle, and point a reproduction at them."""

import json
import logging
import re
from pathlib import Path

from reelrl.config import Settings
from reelrl.config.functions import named_functions
from reelrl.config.load import flat_settings
from reelrl.files import atomic
from reelrl.user_code import is_from_python
from reelrl.user_code.sources import files_digest, source_files

log = logging.getLogger(__name__)


def copy_outside_functions(settings: Settings, root: Path, bundle: Path, bundle_name: str) -> dict[str, str]:
    """Copy each function's file that lies outside `root` to the bundle's `code/`, with the modules beside it.

    Return the functions' new names, relative to `root`, by their old ones. `release pack` warns of those that remain.
    """
    renamed = {}
    for spec in (spec for specs in named_functions(settings).values() for spec in specs if not is_from_python(spec)):
        (location, _, name), files = spec.rpartition(":"), source_files(spec)
        is_script = location.endswith(".py") or [path.stem for path in files[:1]] == [location]  # and no package's
        if files and is_script and not files[0].is_relative_to(root.resolve()):
            folder, home = Path("code", files_digest(files)[:12]), files[0].parent
            for file in (file for file in files if file.is_relative_to(home)):
                if (bundle / (copy := folder / file.relative_to(home))).exists():  # another function needs it too
                    continue
                log.warning(f"{spec} needs {file}, so a release publishes it as {bundle_name}/{copy}")
                with atomic(bundle / copy) as scratch:
                    scratch.write_bytes(file.read_bytes())
            renamed[spec] = f"{bundle_name}/{folder}/{files[0].name}:{name}"
    return renamed


def rename_functions(text: str, renamed: dict[str, str]) -> str:
    """Return a run's record or settings with the functions' new names."""
    for old, new in renamed.items():
        text = re.sub(rf"(?<![\w./-]){re.escape(old)}(?!\w)", new.replace("\\", r"\\"), text)
    return text


def function_overrides(settings: Settings) -> list[str]:
    """Return `key=value` for each setting with a function. The author's YAML files may name it by another path."""
    flat = flat_settings(settings)
    keys = ["reward.functions" if k == "reward.function" and not flat[k] else k for k in named_functions(settings)]
    return [f"{key}={flat[key] if isinstance(flat[key], str) else json.dumps(flat[key])}" for key in keys]
