"""Hash a function that has no file of its own, such as one from a notebook.

The hash covers its bytecode, and the values and functions that it uses. Unlike a pickle, it is the same after a cell
has been run again, or in a new kernel.
"""

import copyreg
import dis
import hashlib
import inspect
import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from reelrl.user_code.sources import files_digest, is_users, source_files

ARRAY_SAMPLE = 4096  # evenly spaced elements stand for a larger array, which may be a model's weights
_CLASS_BOOKKEEPING = {"__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"}


def fingerprint(function: Callable[..., Any]) -> str:
    """Return a hash of the function's code and of all that it refers to."""
    digest, seen, pending = hashlib.sha256(), dict[int, tuple[int, Any]](), list[Any]([function])
    while pending:
        value = pending.pop()
        if type(value) in (type(None), bool, int, float, complex, str, bytes):
            token = ascii(value)
        elif id(value) in seen and not isinstance(value, tuple | frozenset | CodeType):  # Python may merge constants
            token = f"same as {seen[id(value)][0]}"
        else:
            if not isinstance(value, tuple | frozenset | CodeType):
                seen[id(value)] = len(seen), value  # kept alive, so that its id is not used again
            pending += (parts := _parts(value))
            token = f"{type(value).__qualname__} of {len(parts)}"
        digest.update(f"{token}\n".encode())
    return digest.hexdigest()


def _parts(value: Any) -> list[Any]:
    """Return what defines a value. A library's functions and classes count by their names."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return [part for item in value.items() for part in item]
    if isinstance(value, set | frozenset):  # whose order differs between processes
        return sorted(map(fingerprint, value))
    if isinstance(value, CodeType):
        return [value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, value.co_argcount]
    if isinstance(value, ModuleType):
        files = source_files(f"{value.__name__}:") if value.__name__ != "__main__" else []
        return [value.__name__, files_digest(files)]
    if isinstance(value, FunctionType):
        if not is_users(value.__code__.co_filename):  # it may be a decorator's wrapper, or made by a factory
            return [value.__module__, value.__qualname__, *_closure(value)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_closure(value), *_globals(value)]
    if isinstance(value, type):
        return [value.__qualname__, *(_members(value) if _is_users_class(value) else [value.__module__])]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, property | cached_property | staticmethod | classmethod) or _is_wrapper(value):
        return [getattr(value, name, None) for name in ("fget", "func", "__wrapped__")]
    return [type(value), *_state(value)]


def _state(value: Any) -> list[Any]:
    """Return an object's content. That of a library's object, such as a client or a tokenizer, does not count."""
    if all(hasattr(type(value), name) for name in ("shape", "reshape", "tolist")):
        stride = max(1, math.prod(value.shape) // ARRAY_SAMPLE)
        return [tuple(value.shape), value.reshape(-1)[::stride].tolist()]
    if isinstance(value, random.Random):  # `from random import choice` binds one that each process seeds anew
        return []
    library = type(value).__module__.partition(".")[0]
    if library in sys.stdlib_module_names or library == "reelrl" or _is_users_class(type(value)):
        with suppress(Exception):  # a lock or an open file has no content to compare
            reduced = reduce(value) if (reduce := copyreg.dispatch_table.get(type(value))) else value.__reduce_ex__(4)
            return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return []


def _is_wrapper(value: Any) -> bool:
    return "__wrapped__" in getattr(value, "__dict__", ())


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and is_users(Path(file)))


def _members(kind: type) -> list[Any]:
    return [kind.__bases__, {name: member for name, member in vars(kind).items() if name not in _CLASS_BOOKKEEPING}]


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def _globals(function: FunctionType) -> Iterator[Any]:
    """Yield the global values that the function reads, and the hashes of the user's files that it imports."""
    codes = [function.__code__]
    for code in codes:  # which grows by the functions that are nested in it
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield (value := function.__globals__.get(instruction.argval))
                yield from _attributes(value, code.co_names)
            elif instruction.opname == "IMPORT_NAME":
                yield files_digest(source_files(f"{instruction.argval}:"))


def _attributes(module: Any, names: tuple[str, ...]) -> list[Any]:
    """Return these values of a user's module as it is loaded, since its file may have been edited afterwards."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return [vars(module)[name] for name in names if name in vars(module)] if file and is_users(file) else []
