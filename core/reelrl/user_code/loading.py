"""Import a function that a setting names, check its signature, and say where it is defined or where it failed."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from reelrl.errors import InputError, brief, suggest
from reelrl.files import joint_digest
from reelrl.user_code.imports import FILE_MODULE, SourceLoader, Unloadable, expect_modules
from reelrl.user_code.passed import find_passed, is_from_python, receive
from reelrl.user_code.sources import files_digest, imported_modules, is_users, read_source, source_files

_PACKAGE = str(Path(__file__).parents[1])
_loaded_files: dict[str, bytes] = {}  # each file's content, by the name in `sys.modules`


class NoSuchFunction(Unloadable, AttributeError):
    """The module was imported, and lacks the name."""


def import_function(spec: str) -> Callable[..., Any]:
    """Return the function that `file.py:name`, `module:name` or a name from the Python API stands for.

    Its imports look among the installed packages, then beside its file, and then in the current folder.
    """
    if is_from_python(spec):
        return find_passed(spec).function
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise Unloadable("no function is named; give file.py:name or module:name")
    receive(spec)
    if location.endswith(".py"):
        path = Path(location).expanduser().absolute()
        expect_modules(imported_modules(spec), [path.parent, Path.cwd()])
        module = _import_file(path, location)
    else:
        expect_modules(imported_modules(spec), [Path.cwd()])
        module = importlib.import_module(location)
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        functions = ", ".join(key for key in own if not key.startswith("_")) or "none"
        raise NoSuchFunction(f"{location} has no {name}; its functions are: {functions:.300}") from None
    return function


def _import_file(path: Path, location: str) -> ModuleType:
    """Run the file once, however many settings name it."""
    try:
        name, source = f"{FILE_MODULE}{path.stem}_{joint_digest([str(path.resolve())])[:8]}", read_source(path)
    except FileNotFoundError:
        remedy = "a relative path starts at the current folder, also in a run's settings, so go where the run started"
        remedy = "correct the path" if location.startswith(("/", "~")) else f"{remedy}, or correct the path"
        raise Unloadable(f"{path} does not exist; {remedy}") from None
    if name not in sys.modules or _loaded_files.get(name) != source:
        found = importlib.util.spec_from_file_location(name, path, loader=(loader := SourceLoader(name, str(path))))
        assert found
        _loaded_files.pop(name, None)
        module = sys.modules[name] = importlib.util.module_from_spec(found)
        loader.exec_module(module)
        _loaded_files[name] = source
    return sys.modules[name]


def load_function(
    key: str, spec: str, parameters: Sequence[str], kwargs: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Import the function that the setting `key` names, and raise InputError unless it takes these arguments.

    `parameters` are passed by position, and `kwargs` by name.
    """
    try:
        function = import_function(spec)
        signature = inspect.signature(function)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise InputError(f"{key} = {spec} can't be used: {describe_failure(error)}") from error
    kwargs_key = key.replace(".function", ".kwargs") if key.endswith(".function") else f"{key}_kwargs"
    if problem := _signature_problem(signature, parameters, kwargs or {}, kwargs_key):
        raise InputError(f"{key} = {spec} can't be used: the function at {defined_at(function)} {problem}")
    return function


def _signature_problem(
    signature: inspect.Signature, parameters: Sequence[str], kwargs: Mapping[str, Any], kwargs_key: str
) -> str | None:
    """Say why a function can't be called with these arguments. `kwargs_key` is the setting that holds `kwargs`."""
    expected = f"({', '.join(parameters)})"
    try:
        filled = signature.bind_partial(*parameters).arguments
    except TypeError:
        return f"must take {expected}"
    rest = [parameter for name, parameter in signature.parameters.items() if name not in filled]
    options = {p.name: p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    for name in kwargs:
        try:
            signature.bind_partial(*parameters, **{name: None})
        except TypeError:
            return f"does not take {kwargs_key}.{name}; {suggest(name, options) if options else 'remove that setting'}"
    needed = [p.name for p in rest if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if missing := [name for name in needed if name not in kwargs or name not in options]:
        settings = " and ".join(f"{kwargs_key}.{name}" for name in missing)
        return f"must take {expected}, and also needs {' and '.join(missing)}; set {settings}"
    return None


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
    if isinstance(error, Unloadable):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.filename != "<string>" and is_users(f.filename)]
    installed = [f for f in frames[-1:] if "site-packages" in f.filename and not f.filename.startswith(_PACKAGE)]
    place = [f", at {frame.filename}:{frame.lineno}" for frame in (own or installed)[-1:]]
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{type(error).__name__}: {error.msg}, at {error.filename}:{error.lineno}"
    return f"{type(error).__name__}: {brief(error)}{''.join(place)}"
