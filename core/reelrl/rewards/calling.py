"""Load and call the user's reward functions, and check what they return. All of this runs in a worker process."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

from reelrl.rewards import grounding
from reelrl.rewards.conventions import EXPECTED, Convention, Signature, is_factory, read_signature
from reelrl.rewards.grounding import RowGrounding
from reelrl.user_code import as_number, defined_at, function_digest, import_function, is_from_python
from reelrl.workers import run_async

# The reward under `score`, unless the function does not apply, and its other numbers. Only an accuracy may be None.
Scores = dict[str, float | None]


@dataclass(frozen=True)
class FunctionInfo:
    """FunctionInfo is what the trainer knows of a function that only its workers have imported."""

    name: str
    location: str  # file:line
    digest: str
    signature: Signature


@dataclass(frozen=True)
class WrongResult:
    """A WrongResult says how a function's result breaks its convention."""

    message: str


@cache
def _load(spec: str, kwargs_json: str) -> tuple[Callable[..., Any], dict[str, Any], Signature]:
    """Return the function that scores, with the keyword arguments that the settings give it, and its signature."""
    function, kwargs = import_function(spec), json.loads(kwargs_json)
    if is_factory(function, kwargs) and callable(made := run_async(function(**kwargs))):
        function, kwargs = made, {}
    try:
        return function, kwargs, read_signature(function, kwargs, _reward_type(spec, function))
    except TypeError as error:
        raise BadSignature(f"{defined_at(function)}: {error} (a reward takes {EXPECTED})") from error


class BadSignature(Exception):
    """The function can't be called in any convention."""


def _reward_type(spec: str, function: Callable[..., Any]) -> Any:
    """Return the `REWARD_TYPE` of the file that the setting names, or else of the one that defines the function."""
    if not is_from_python(spec):
        with suppress(AttributeError):
            return import_function(f"{spec.rpartition(':')[0]}:REWARD_TYPE")
    return getattr(sys.modules.get(getattr(function, "__module__", "")), "REWARD_TYPE", None)


def inspect_function(spec: str, kwargs_json: str) -> FunctionInfo | str:
    """Import the function and describe it, or say what is wrong with its signature."""
    try:
        function, _, signature = _load(spec, kwargs_json)
    except BadSignature as error:
        return str(error)
    name = getattr(function, "__name__", "")
    name = name if name.isidentifier() else spec.rpartition(":")[2]
    return FunctionInfo(name, defined_at(function), function_digest(spec), signature)


def call_function(
    spec: str, kwargs_json: str, arguments: list[Any], keywords: dict[str, Any], replies: int, row: RowGrounding
) -> list[Scores] | WrongResult:
    """Call the function, and return the scores of each of the replies."""
    function, kwargs, signature = _load(spec, kwargs_json)
    grounding.current_row = row
    convention, logs = signature.convention, _Logs(replies)
    keywords |= {name: getattr(logs, name) for name in ("log_extra", "log_metric") if name in signature.keywords}
    result = run_async(function(*arguments, **keywords | kwargs))
    results = _as_list(result) if convention.is_batch else [result]
    if results is None:
        found = f"{result!r:.80}"
    elif len(results) != replies:
        found = f"a list of {len(results)} for a batch of {replies}"
    else:
        scores = [_read_scores(each, convention) for each in results]
        if None not in scores:
            return [logs.of_reply(index) | (each or {}) for index, each in enumerate(scores)]
        found = "a list with " * convention.is_batch + f"{results[scores.index(None)]!r:.80}"
    return WrongResult(
        f"the function at {defined_at(function)} returned {found}, not {convention.result} ({convention.value})"
    )


def _as_list(result: Any) -> list[Any] | None:
    """Return the items of a list, an array, a tensor or a generator, and None for anything else."""
    is_scalar = isinstance(result, str | bytes | dict | set) or getattr(result, "ndim", 1) == 0
    return list(result) if isinstance(result, Iterable) and not is_scalar else None


def _read_scores(result: Any, convention: Convention) -> Scores | None:
    """Return the numbers in one reply's result, or None if that is not what the convention asks for."""
    if convention is Convention.TRL:  # where NaN, too, means that the function does not apply
        if (number := math.nan if result is None else as_number(result)) is None:
            return None
        return {} if math.isnan(number) else {"score": number}
    entries = result if isinstance(result, dict) else {"score": result}
    scores = Scores(_numbers(entries))
    if not (score_key := next((key for key in convention.score_keys if key in scores), None)):
        return None
    reward = scores.pop(score_key)
    ungraded: Scores = {key: None for key in convention.accuracy_keys if entries.get(key, 0) is None}
    return scores | ungraded | {"score": reward}


def _numbers(entries: dict[Any, Any]) -> dict[str, float]:
    return {str(key): number for key, value in entries.items() if (number := as_number(value)) is not None}


class _Logs:
    """_Logs collects the numbers that a function gives to TRL's two callbacks during one call."""

    def __init__(self, replies: int) -> None:
        self._replies = replies
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns[column].extend(values)

    def of_reply(self, index: int) -> Scores:
        """Return the batch's metrics, and this reply's numbers in the columns that have a value for each reply."""
        logged = {name: fmean(values) for name, values in self._metrics.items()}
        logged |= {name: values[index] for name, values in self._columns.items() if len(values) == self._replies}
        numbers = _numbers(logged)
        # A logged `score` must not pass for the reward of a reply that the function does not apply to.
        return {"logged_score" if n == "score" else n: value for n, value in numbers.items() if math.isfinite(value)}
