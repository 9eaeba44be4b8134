"""Turn the Python API's arguments into settings, in which each function has a name."""

import io
import marshal
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from reelrl.config import Settings
from reelrl.config.load import load_layers
from reelrl.errors import InputError, brief
from reelrl.user_code import defined_at
from reelrl.user_code.passed import Pickled, python_spec
from reelrl.user_code.sources import is_importable, source_files

Layer = str | os.PathLike[str] | Mapping[str, Any]
Function = Callable[..., Any] | str
Rewards = Function | Sequence[Function | tuple[Function, float] | Mapping[str, Any]]
_KEYWORDS = {"advantage": "objective.advantage", "loss": "objective.loss", "env": "env.function"}
# What a function at each key is called. Rewards and tools run in worker processes.
_ROLES = {key: role for role, key in _KEYWORDS.items()} | {"tools.use": "tool"}
_ROLES |= dict.fromkeys(["reward.function", "reward.functions", "reward.functions.function"], "reward")


@dataclass
class Functions:
    """Functions holds those of one call, by the names that the settings have for them."""

    by_spec: dict[str, Callable[..., Any]] = field(default_factory=dict)
    pickles: dict[str, Pickled] = field(default_factory=dict)  # of those that run in workers

    def as_settings(self, value: Any, key: str = "") -> Any:
        """Return a dict layer as YAML would give it, with a name in place of each function."""
        if isinstance(value, Mapping):
            return {name: self.as_settings(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_settings(item, key) for item in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return self._add(value, key) if callable(value) else value

    def _add(self, function: Callable[..., Any], key: str) -> str:
        if not (role := _ROLES.get(key)):
            raise InputError(f"{key} can't be a function; give a value that YAML can hold")
        name = first = _name(function).replace("<lambda>", role)
        for number in range(2, len(self.by_spec) + 2):
            if self.by_spec.get(python_spec(role, name), function) is not function:
                name = f"{first}_{number}"
        self.by_spec[spec := python_spec(role, name)] = function
        if role in ("reward", "tool"):
            self.pickles[spec] = _pickle(function, role)
        return spec


def resolve_layers(layers: Sequence[Layer], **keywords: Any) -> tuple[Settings, Functions]:
    """Return the settings of the layers and of the keywords `reward`, `advantage`, `loss` and `env`."""
    functions, plain = Functions(), list[str | dict[str, Any]]()
    for layer in layers:
        if not isinstance(layer, str | os.PathLike | Mapping):
            raise InputError(
                f"a {type(layer).__name__} is no layer of settings; give YAML files, key=value strings and dicts as "
                "separate arguments, and functions by keyword, such as reward=f"
            )
        plain.append(functions.as_settings(layer))
    reward = keywords.pop("reward")
    last = {_KEYWORDS[name]: value for name, value in keywords.items() if value is not None}
    if reward is not None:
        is_list = isinstance(reward, list | tuple)
        if is_list:
            reward = list(map(_weighted, reward))
        last |= {"reward.function": None if is_list else reward, "reward.functions": reward if is_list else None}
    settings = load_layers([*plain, functions.as_settings(last)])
    # A file's routes may cover every source, and the given reward would then never be called.
    if reward is not None and not any("function" in route for route in settings.reward.routes.values()):
        settings = settings.model_copy(update={"reward": settings.reward.model_copy(update={"routes": {}})})
    return settings, functions


def _weighted(entry: Any) -> Any:
    """Return a `(function, weight)` pair as `reward.functions` takes it."""
    return {"function": entry[0], "weight": entry[1]} if isinstance(entry, list | tuple) and len(entry) == 2 else entry


def _name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return _name(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


class _Pickler(cloudpickle.Pickler):
    """This keeps the name of a function's file, which cloudpickle drops and error messages need."""

    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer)
        self.modules: set[str] = set()  # of the functions and classes in the pickle

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type):
            self.modules.add(str(value.__module__))
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickle(function: Callable[..., Any], role: str) -> Pickled:
    """Pickle a function for the workers. cloudpickle sends a module's function by name, if they can import that."""
    module = sys.modules.get(getattr(getattr(function, "func", function), "__module__", ""))
    by_value = module and not is_importable(module)
    try:
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        (pickler := _Pickler(buffer := io.BytesIO())).dump(function)
        files = [file for name in sorted(pickler.modules - {"__main__"}) for file in source_files(f"{name}:")]
        return Pickled(buffer.getvalue(), files)
    except Exception as error:  # an object's own `__reduce__` may raise anything
        raise InputError(
            f"the {role} at {defined_at(function)} can't be sent to a worker process ({brief(error)}); "
            "make locks, clients and open files inside the function, or define it in a module that you import"
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
