"""Pack the user's functions that a release's runs and commands name, and say which of them a recipient would lack."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from reelrl.config.functions import FUNCTION_KEYS, functions_in_file
from reelrl.errors import InputError
from reelrl.files import file_digest, read_json
from reelrl.release import tree as trees
from reelrl.release.spec import SPEC, ReleaseSpec
from reelrl.release.tree import matches
from reelrl.user_code import is_from_python
from reelrl.user_code.sources import files_digest, source_files

_ASSIGNED = re.compile(rf"({'|'.join(map(re.escape, FUNCTION_KEYS))})=(['\"]?\[[^\]]*\]|\S+)")
_FUNCTION = re.compile(r"[\w~./$}-]+:[A-Za-z_][\w.]*")
log = logging.getLogger(__name__)


def missing_plugin_files(packed: dict[str, Path], work: Path, tree: Path, spec: ReleaseSpec) -> dict[str, Path]:
    """Return the files that the functions need and that are not yet packed, such as those that git ignores.

    An ignored module that a function only imports may hold the author's keys, so release.yaml has to allow it.
    """
    added: dict[str, Path] = {}
    own, importers = set[Path](), dict[str, str]()  # the functions' own files, and what needs each added path
    for place, key, function in dict.fromkeys(_references(packed, spec)):
        named, location = f"{place} has {key} = {function}", function.rpartition(":")[0]
        if is_from_python(function):
            log.warning(f"{named}, which came from Python and can't be packed; train with it as FILE.py:NAME")
            continue
        root = tree if source_files(function, tree) else work
        if not (files := source_files(function, root)) and location.endswith(".py"):
            log.warning(f"{named}, and {location} is not in {work}; put it there, or a recipient can't run it")
        elif location.startswith(("/", "~")):
            log.warning(f"{named}, which a recipient won't find; keep the file in {work}, and give a relative path")
        for file in () if location.startswith(("/", "~")) else files:
            if not file.is_relative_to(root.resolve()):
                log.warning(f"{named}, which needs {file}; move that into {work}, or a recipient can't run it")
            elif matches(path := str(file.relative_to(root.resolve())), spec.exclude):
                log.warning(f"{named}, which needs {path}; {SPEC} excludes that, so a recipient can't run it")
            elif path not in packed:
                added[path], importers[path] = file, named
        own.update(files[:1])
        if files and _trained_digest(packed, place, key) not in (None, files_digest(files), file_digest(files[0])):
            log.warning(f"{named}, whose source has changed since that run; restore it, or the run won't reproduce")
    imports = [path for path, file in added.items() if file not in own and not matches(path, spec.allow_imports)]
    if ignored := imports and sorted(set(imports) - set(trees.source_files(work))):
        raise InputError(
            f"{importers[ignored[0]]}, which imports {ignored[0]}, a file that git ignores or that is not source; "
            f"list {', '.join(ignored)} in {SPEC} under allow_imports to publish, or under exclude to leave out"
        )
    for path in added:
        log.warning(f"{path} is packed, though it is not among the source files, because {importers[path]}")
    return added


def _references(packed: dict[str, Path], spec: ReleaseSpec) -> Iterator[tuple[str, str, str]]:
    """Yield the place, the setting and the name of each function in the bundled runs, the commands and the steps."""
    scripts = {SPEC: "\n".join(step.run for step in spec.steps)}
    for path, source in packed.items():
        if source.is_file() and matches(path, ["evidence/runs/*/config.yaml", "commands/*.yaml", "commands/*.yml"]):
            yield from ((path, key, function) for key, function in functions_in_file(source))
        elif source.is_file() and path.startswith("commands/") and not path.endswith(".md"):
            scripts[path] = source.read_text(errors="replace")
    for path, text in scripts.items():
        for key, value in _ASSIGNED.findall(re.sub(r"(?m)(^|\s)#.*", "", text)):
            yield from ((path, key, function) for function in _FUNCTION.findall(value) if "$" not in value)


def _trained_digest(packed: dict[str, Path], place: str, key: str) -> str | None:
    """Return the hash that a bundled run recorded of a setting's function, if the setting has just one."""
    record = packed.get(str(Path(place).with_name("run.json")))
    if not record or sum(key == other for other, _ in functions_in_file(packed[place])) > 1:
        return None
    return read_json(record).get("digests", {}).get(key)
