"""Find the user's own source files that a function needs, by reading their imports. None of them is run."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from reelrl.files import file_digest, joint_digest

_INSTALLED = (
    Path(__file__).resolve().parents[1],
    *(Path(folder).resolve() for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages())),
)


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
    return Path(file).resolve() in map(Path.resolve, _find_module(module.__name__, [Path(entry) for entry in sys.path]))


def source_files(spec: str, folder: Path | None = None) -> list[Path]:
    """Return the file that `spec` names, and then the user's own modules that it imports, directly or not.

    `folder` takes the place of the current folder. A function of an installed package has no such files.
    """
    location, folder = spec.rpartition(":")[0], folder or Path.cwd()
    roots = [folder / entry for entry in sys.path if is_users(folder / entry)]
    if not location.endswith(".py"):
        return _with_imports(_find_module(location, [folder, *roots])[::-1], [folder, *roots])
    path = folder / Path(location).expanduser()
    return _with_imports([path], [path.parent, folder, *roots]) if path.is_file() else []


def files_digest(files: Sequence[Path]) -> str:
    """Return one hash of the files' contents. That of a single file is its SHA-256."""
    digests = [file_digest(path) for path in files]
    return digests[0] if len(digests) == 1 else joint_digest(digests)


def _with_imports(files: Sequence[Path], roots: Sequence[Path]) -> list[Path]:
    """Return the files, followed by those under `roots` that they import anywhere, also inside a function."""
    found = [path.resolve() for path in files]
    for path in found:  # which grows
        for name, level in _imports(path):
            modules = _find_module(name, list(path.parents[level - 1 : level]) if level else roots)
            found += [module for module in map(Path.resolve, modules) if module not in found]
    return found


def _imports(path: Path) -> Iterator[tuple[str, int]]:
    """Yield each name that may be a module which the file imports, with the number of its leading dots."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # importing the file reports this
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((".".join(filter(None, [node.module, alias.name])), node.level) for alias in node.names)


def _find_module(name: str, roots: Sequence[Path]) -> list[Path]:
    """Return the user's files that importing a dotted name runs: each package's `__init__.py`, and the module."""
    parts, folders, found = name.split("."), list(map(str, roots)), []
    for part in () if parts[0] == "reelrl" or parts[0] in sys.stdlib_module_names else parts:
        specs = [spec for folder in folders if (spec := PathFinder.find_spec(part, [folder]))]
        if spec := next((spec for spec in specs if spec.origin), None):
            found.append(Path(str(spec.origin)))
            folders = list(spec.submodule_search_locations or ())
        else:  # a namespace package, or nothing
            folders = [str(Path(folder, part)) for folder in folders]
    return [path for path in found if path.suffix == ".py" and is_users(path)]
