"""Decide which file, and which version of it, each of the user's modules is loaded from while a job runs.

A job reads each source file once. Its hash, the trainer and every worker use those bytes, whatever is edited later.
"""

import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from reelrl.user_code import sources
from reelrl.user_code.sources import is_users, read_source

FILE_MODULE = "_user_"  # how the module of a `file.py:name` starts


class Unloadable(Exception):
    """A setting's function can't be loaded. The message has the remedy."""


class SourceLoader(SourceFileLoader):
    """This loader runs the job's version of a file. Python's bytecode cache would miss a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(read_source(Path(self.path)), self.path, "exec", dont_inherit=True)


class _Finder:
    """This import hook finds the modules of the user's functions, and leaves all others to Python."""

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}  # by the module's name
        self.folders: list[str] = []  # what was on `sys.path` before the user's code could add to it
        self.set_aside: dict[str, ModuleType] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        usual = PathFinder.find_spec(name, path, target)
        file = Path(usual.origin) if usual and usual.origin else None
        if name in self.files and (not file or (is_users(file) and not self._is_in_added_folder(name))):
            file = file if file and file.resolve() == self.files[name] else self.files[name]
        if not file or file.resolve() not in (sources.pinned or ()):
            return usual
        return importlib.util.spec_from_file_location(name, file, loader=SourceLoader(name, str(file)))

    def _is_in_added_folder(self, name: str) -> bool:
        added = [folder for folder in sys.path if folder not in self.folders]
        return bool(PathFinder.find_spec(name.partition(".")[0], added))


_finder = _Finder()


def expect_modules(files: Mapping[str, Path], folders: Sequence[Path]) -> None:
    """Have these names import these files afresh, and let other imports fall back on the folders."""
    sys.path += [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]
    importlib.invalidate_caches()
    if _finder not in sys.meta_path:
        return
    for name, file in files.items():
        if (other := _finder.files.get(name, file)) != file:
            raise Unloadable(f"two functions import {file} and {other}, both as {name}; rename one of the files")
    new = {name.partition(".")[0] for name in files} - {name.partition(".")[0] for name in _finder.files}
    loaded = {name for name in new & sys.modules.keys() if any(map(is_users, _places(name)))}
    for name in [name for name in sys.modules if name.partition(".")[0] in loaded]:
        _finder.set_aside[name] = sys.modules.pop(name)
    _finder.files |= files
    _finder.folders = _finder.folders or list(sys.path)
    _finder.folders += map(str, folders)


def pin_sources() -> None:
    """From now on, read each of the user's files only once."""
    sources.pinned = {}
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)


@contextmanager
def pinned_sources() -> Iterator[None]:
    """Pin the user's files for one job, and then undo its imports, so that a later job reads the files again."""
    if _finder in sys.meta_path:
        yield
        return
    folders, modules = list(sys.path), set(sys.modules)
    pin_sources()
    try:
        yield
    finally:
        added = [folder for folder in sys.path if folder not in folders and is_users(folder)]
        homes = [*map(Path, added), Path.cwd()]
        new = (sys.modules.keys() - modules) | (sys.modules.keys() & _finder.set_aside.keys())
        own = {name for name in new if name.startswith(FILE_MODULE) or name in _finder.set_aside}
        for name in (name for name in new if "." not in name):
            if any(is_users(place) and (place.parent in homes or name in _finder.files) for place in _places(name)):
                own.add(name)
        for name in new:
            if name.partition(".")[0] in own or name in own:
                del sys.modules[name]
        sys.modules.update(_finder.set_aside)
        sys.path[:] = [folder for folder in sys.path if folder not in added]
        sys.meta_path.remove(_finder)
        sources.pinned, _finder.files, _finder.folders, _finder.set_aside = None, {}, [], {}


def _places(name: str) -> list[Path]:
    """Return an imported module's file, or a package's folders."""
    spec = getattr(sys.modules[name], "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin] * spec.has_location)
    return [Path(place) for place in places or ()]
