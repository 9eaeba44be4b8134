"""Find the user's own source files that a function needs, by reading their imports. None of them is run."""

import ast
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from reelrl.files import joint_digest

_INSTALLED = (
    Path(__file__).resolve().parents[1],
    *(Path(folder).resolve() for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages())),
)
pinned: dict[Path, bytes] | None = None  # while a job runs, the content of each file as that job first read it


def read_source(path: Path) -> bytes:
    """Return a source file's content, as of the first time that the running job read it."""
    if pinned is None:
        return path.read_bytes()
    if (path := path.resolve()) not in pinned:
        pinned.setdefault(path, path.read_bytes())
    return pinned[path]


def is_users(path: str | Path) -> bool:
    """Return whether a file is the user's own: not reelrl's, not Python's, and not an installed package's."""
    if str(path).startswith("<frozen"):
        return False
    path = Path(path).resolve()
    return not any(map(path.is_relative_to, _INSTALLED)) and not {"site-packages", "dist-packages"} & set(path.parts)


def is_importable(module: ModuleType) -> bool:
    """Return whether another process with this `sys.path` would find the module by its name."""
    file = getattr(module, "__file__", None)
    if not file or not is_users(file) or module.__name__.startswith("reelrl"):
        return True
    return Path(file).resolve() in _find_module(module.__name__, [Path(entry) for entry in sys.path]).values()


def source_files(spec: str, folder: Path | None = None) -> list[Path]:
    """Return the file that `spec` names, and then the user's own modules that it imports, directly or not.

    `folder` takes the place of the current folder. A function of an installed package has no such files.
    """
    return _scan(spec, folder or Path.cwd())[0]


def imported_modules(spec: str) -> dict[str, Path]:
    """Return those of the source files that are imported by an absolute name, by that name."""
    return _scan(spec, Path.cwd())[1]


def files_digest(files: Sequence[Path]) -> str:
    """Return one hash of the files' contents. That of a single file is its SHA-256."""
    digests = [hashlib.sha256(read_source(path)).hexdigest() for path in files]
    return digests[0] if len(digests) == 1 else joint_digest(digests)


def _scan(spec: str, folder: Path) -> tuple[list[Path], dict[str, Path]]:
    """Follow the imports, also those inside a function. A module beside the named file comes before any other."""
    location = spec.rpartition(":")[0]
    roots = [folder, *(folder / entry for entry in sys.path if is_users(folder / entry))]
    if location.endswith(".py"):
        path = folder / Path(location).expanduser()
        files, named, roots = [path.resolve()] * path.is_file(), {}, [path.parent, *roots]
    else:
        named = _find_module(location, roots)
        files = list(named.values())[::-1]
    for path in files:  # which grows
        for name, level in _imports(path):
            modules = _find_module(name, list(path.parents[level - 1 : level]) if level else roots)
            files += [module for module in modules.values() if module not in files]
            named |= {} if level else modules
    return files, named


def _imports(path: Path) -> Iterator[tuple[str, int]]:
    """Yield each name that may be a module which the file imports, with the number of its leading dots."""
    try:
        tree = ast.parse(read_source(path))
    except (SyntaxError, ValueError):  # importing the file reports this
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((".".join(filter(None, [node.module, alias.name])), node.level) for alias in node.names)


def _find_module(name: str, roots: Sequence[Path]) -> dict[str, Path]:
    """Return the user's files that importing a dotted name runs: each package's `__init__.py`, and the module."""
    parts, folders, found = name.split("."), list(map(str, roots)), {}
    for depth, part in enumerate(() if parts[0] == "reelrl" or parts[0] in sys.stdlib_module_names else parts, 1):
        specs = [spec for folder in folders if (spec := PathFinder.find_spec(part, [folder]))]
        if spec := next((spec for spec in specs if spec.origin), None):
            found[".".join(parts[:depth])] = Path(str(spec.origin))
            folders = list(spec.submodule_search_locations or ())
        else:  # a namespace package, or nothing
            folders = [str(Path(folder, part)) for folder in folders]
    return {name: path.resolve() for name, path in found.items() if path.suffix == ".py" and is_users(path)}
