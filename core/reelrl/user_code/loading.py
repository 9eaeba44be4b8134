"""Import a function that a setting names, check its signature, and say where it is defined or where it failed."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from reelrl.errors import InputError, brief
from reelrl.user_code.passed import find_passed, is_from_python
from reelrl.user_code.sources import files_digest, is_users, source_files

_PACKAGE = str(Path(__file__).parents[1])
_loaded_files: dict[str, tuple[Path, bytes]] = {}  # the file and its content, by the name in `sys.modules`


def import_function(spec: str) -> Callable[..., Any]:
    """Return the function that `file.py:name`, `module:name` or a name from the Python API stands for.

    This adds the file's folder, or the current folder, to `sys.path`.
    """
    if is_from_python(spec):
        return find_passed(spec).function
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise ValueError("no function is named")
    path = Path(location).expanduser().absolute()
    if (folder := str(path.parent if location.endswith(".py") else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    if location.endswith(".py"):
        return getattr(_import_file(path), name)
    if all(part.isidentifier() for part in location.split(".")):
        return pkgutil.resolve_name(spec)
    return getattr(importlib.import_module(location), name)  # resolve_name refuses names such as my-reward


def _import_file(path: Path) -> ModuleType:
    """Run the file once, however many settings name it. Python's bytecode cache would miss a quick edit."""
    name, source = f"_user_{path.stem}", path.read_bytes()
    if name not in sys.modules or _loaded_files.get(name) != (path, source):
        found = importlib.util.spec_from_file_location(name, path)
        assert found
        _loaded_files.pop(name, None)
        module = sys.modules[name] = importlib.util.module_from_spec(found)
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        _loaded_files[name] = path, source
    return sys.modules[name]


@contextmanager
def forgetting_imports() -> Iterator[None]:
    """Undo what `import_function` does in the block, so that a later run in this process reads the files again."""
    folders, modules = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        added = [folder for folder in sys.path if folder not in folders and is_users(folder)]
        new = sys.modules.keys() - modules
        own = {name for name in new if name in _loaded_files or _lies_in(name, [*added, Path.cwd()])}
        for name in new:
            if name.partition(".")[0] in own or name in own:
                del sys.modules[name]
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def _lies_in(module: str, folders: Sequence[str | Path]) -> bool:
    """Return whether an imported module or package is directly in one of the folders."""
    spec = None if "." in module else getattr(sys.modules[module], "__spec__", None)
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return any(Path(place).parent in map(Path, folders) and is_users(place) for place in places)


def load_function(
    key: str, spec: str, parameters: Sequence[str], kwargs: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Import the function that the setting `key` names, and raise InputError unless it takes these arguments.

    `parameters` are passed by position, and `kwargs` by name.
    """
    expected = f"({', '.join([*parameters, *(f'{name}=...' for name in kwargs or ())])})"
    try:
        function = import_function(spec)
        signature = inspect.signature(function)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise InputError(
            f"{key} = {spec} can't be used ({describe_failure(error)}); "
            f"give module:name or file.py:name of a function of {expected}"
        ) from error
    try:
        signature.bind(*parameters, **kwargs or {})
    except TypeError as error:
        raise InputError(
            f"{key} = {spec} can't be used ({error}); the function at {defined_at(function)} must take {expected}"
        ) from error
    return function


def function_digest(spec: str) -> str:
    """Return a hash of the function's source: its file, with the user's own modules that it imports.

    A file that imports none has that file's SHA-256.
    """
    if is_from_python(spec):
        return find_passed(spec).digest
    files = source_files(spec)
    if not files and (code := _code(import_function(spec))) and Path(code.co_filename).is_file():  # it is installed
        files = [Path(code.co_filename)]
    return files_digest(files)


def defined_at(function: Callable[..., Any]) -> str:
    """Return the `file:line` at which a function is defined."""
    code = _code(function)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def _code(function: Any) -> CodeType | None:
    """Return the code behind a function, through partials, decorators, and an object's `__call__`."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _code(function.func)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def describe_failure(error: BaseException) -> str:
    """Return an exception's type and message, with the last line of the user's own code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.filename != "<string>" and is_users(f.filename)]
    installed = [f for f in frames[-1:] if "site-packages" in f.filename and not f.filename.startswith(_PACKAGE)]
    place = [f", at {frame.filename}:{frame.lineno}" for frame in (own or installed)[-1:]]
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{type(error).__name__}: {error.msg}, at {error.filename}:{error.lineno}"
    return f"{type(error).__name__}: {brief(error)}{''.join(place)}"
