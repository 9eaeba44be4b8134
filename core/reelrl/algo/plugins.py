"""Load the advantage and the loss that the settings name, and check what they return.

Importing this module does not import torch.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import TypeAdapter, ValidationError

from reelrl.algo.advantages import ESTIMATORS, Advantage, Needs, TokenValues
from reelrl.algo.losses import POLICY_LOSSES, LossInputs, LossOutputs
from reelrl.config.schema import ObjectiveSettings
from reelrl.errors import InputError
from reelrl.files import first_validation_error
from reelrl.types import Episode, Group
from reelrl.user_code import as_number, defined_at, describe_failure, function_digest, import_function, load_function

if TYPE_CHECKING:
    from torch import Tensor

Kind = Literal["advantage", "loss"]
_PARAMETERS: dict[Kind, tuple[str, ...]] = {"advantage": ("group",), "loss": ("logprobs", "inputs")}
_BUILT_IN: dict[Kind, Mapping[str, Callable[..., Any]]] = {"advantage": ESTIMATORS, "loss": POLICY_LOSSES}
_ON_REQUEST = ("groups", "token_rewards")  # an advantage gets these if it has parameters of these names


class LossFailed(InputError):
    """The user's loss failed in the middle of an update, so the weights must not be saved."""


@dataclass(frozen=True)
class Plugin:
    """A Plugin is an advantage or a loss, the user's or a built-in one, bound to its keyword arguments."""

    setting: str  # as messages quote it: `objective.loss = my.py:loss`
    function: Callable[..., Any]
    digest: str = ""  # of the user's source
    requests: tuple[str, ...] = ()  # those of _ON_REQUEST that it takes

    @property
    def is_users(self) -> bool:
        """Return whether the function is the user's own, and not a built-in one under any name."""
        return not any(_built_in_name(kind, self.function) for kind in _BUILT_IN)

    @property
    def needs(self) -> Needs:
        """Return what an advantage estimator needs of the step."""
        needs = getattr(_without_partials(self.function), "needs", None)
        return needs if isinstance(needs, Needs) else Needs()

    @property
    def label(self) -> str:
        """Return the setting, with the function's file and line."""
        return f"{self.setting} (at {defined_at(self.function)})"

    def advantage(
        self, group: Group, groups: Sequence[Group] = (), token_rewards: Sequence[TokenValues] = ()
    ) -> tuple[list[Advantage | None], dict[str, float]]:
        """Call the function as an advantage estimator, and return its values and its metrics."""
        offered = {"groups": groups, "token_rewards": token_rewards}
        returned = self._call(InputError, group, **{name: offered[name] for name in self.requests})
        values, metrics = returned if _is_pair(returned) and isinstance(returned[1], Mapping) else (returned, {})
        values = values.tolist() if hasattr(values, "tolist") else values

        def wrong(what: str, remedy: str) -> InputError:
            return self._wrong(InputError, f"returned {what} for {group.question.origin}", remedy)

        if not isinstance(values, list | tuple) or len(values) != len(group.episodes):
            remedy = f"return a list with one finite number for each of the group's {len(group.episodes)} episodes"
            raise wrong(f"{returned!r:.80}", remedy)
        advantages: list[Advantage | None] = []
        for number, (value, episode) in enumerate(zip(values, group.episodes, strict=True)):
            advantages.append(advantage := _as_advantage(value, episode))
            if advantage is None and value is not None:
                remedy = f"give it one finite number, one for each of its {episode.response_length} tokens, or None"
                raise wrong(f"{value!r:.80} as the advantage of episode {number}", remedy)
        for name, value in metrics.items():
            if (figure := as_number(value)) is None or not math.isfinite(figure):
                raise wrong(f"{value!r:.80} as the metric {name}", "a metric must be one finite number")
        return advantages, {f"advantage/{name}": float(value) for name, value in metrics.items()}

    def loss(self, logprobs: "Tensor", inputs: LossInputs) -> LossOutputs:
        """Call the function as a policy loss. It may leave out the metrics."""
        returned = self._call(LossFailed, logprobs, inputs)
        losses, metrics = returned if _is_pair(returned) else (returned, {})
        if not _is_like(losses, logprobs) or not isinstance(metrics, Mapping):
            problem = "must return a loss for each token, shaped as `logprobs` is, and may add a dict of metrics"
            raise self._wrong(LossFailed, problem, "leave the mean to objective.aggregation")
        per_token = {}
        for name, value in metrics.items():
            is_scalar = isinstance(value, Real) or (isinstance(value, type(logprobs)) and not value.ndim)
            if not is_scalar and not _is_like(value, logprobs):
                problem = f"returned the metric {name} as neither one number nor one for each token"
                raise self._wrong(LossFailed, problem, "give a number, or a tensor shaped as `logprobs` is")
            key = name if name == "clip_fraction" else f"loss/{name}"  # as from a built-in loss that it wraps
            per_token[key] = logprobs.new_zeros(logprobs.shape) + value if is_scalar else value
        if logprobs.requires_grad and not losses.requires_grad:
            raise self._wrong(LossFailed, "returned a loss without a gradient", "compute it from `logprobs`")
        return losses, per_token

    def _wrong(self, failure: type[InputError], problem: str, remedy: str) -> InputError:
        return failure(f"{self.label} {problem}; {remedy}")

    def _call(self, failure: type[InputError], *arguments: Any, **keywords: Any) -> Any:
        try:
            return self.function(*arguments, **keywords)
        except InputError as error:  # from a built-in function, whose message has the remedy
            raise failure(f"{self.setting}: {error}") from error
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            raise failure(
                f"{self.setting} raised {describe_failure(error)}; "
                "correct the function; docs/methods.md lists what it is given"
            ) from error


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def _is_like(value: Any, tensor: "Tensor") -> bool:
    return isinstance(value, type(tensor)) and value.shape == tensor.shape


def _as_advantage(value: Any, episode: Episode) -> Advantage | None:
    """Return the value as one finite number, or as one for each sampled token. Return None if it is neither."""
    try:
        array = np.asarray(value.tolist() if hasattr(value, "detach") else value)  # a tensor may be on any device
    except (TypeError, ValueError, RuntimeError):  # such as a ragged list
        return None
    if array.dtype.kind not in "biuf" or array.shape not in ((), (episode.response_length,)):
        return None
    if not np.isfinite(array).all():
        return None
    return array.astype(np.float64) if array.ndim else float(array)


def load_plugins(settings: ObjectiveSettings) -> dict[str, Plugin]:
    """Return the advantage and the loss that are given as functions, by the setting's key, and check all keywords."""
    plugins = {}
    with_built_in_names(settings)
    for kind in _PARAMETERS:
        if ":" in getattr(settings, kind):
            plugins[f"objective.{kind}"] = _load(kind, settings)
        else:
            built_in(kind, settings)
    return plugins


def with_built_in_names(settings: ObjectiveSettings) -> ObjectiveSettings:
    """Return the settings with each built-in function under its name, and check the rules that go by those names."""
    specs = {kind: spec for kind in _BUILT_IN if ":" in (spec := getattr(settings, kind))}
    names = {kind: name for kind, spec in specs.items() if (name := _built_in_name(kind, _imported(spec)))}
    try:
        return ObjectiveSettings.model_validate({**settings.model_dump(), **names}) if names else settings
    except ValidationError as error:
        raise InputError(first_validation_error(error)[1]) from error


def built_in(kind: Kind, settings: ObjectiveSettings) -> Plugin:
    """Return the built-in function that the setting names."""
    name = getattr(settings, kind)
    function = _BUILT_IN[kind][name]
    kwargs = _built_in_options(kind, function, getattr(settings, f"{kind}_kwargs"))
    return Plugin(f"objective.{kind} = {name}", partial(function, **kwargs), "", _requests(kind, function, kwargs))


def _load(kind: Kind, settings: ObjectiveSettings) -> Plugin:
    key, spec, kwargs = f"objective.{kind}", getattr(settings, kind), getattr(settings, f"{kind}_kwargs")
    requests: tuple[str, ...] = ()
    if function := _imported(spec):
        with suppress(TypeError, ValueError):  # load_function explains what has no signature
            requests = _requests(kind, function, kwargs)
        if _built_in_name(kind, function):
            kwargs = _built_in_options(kind, _without_partials(function), getattr(function, "keywords", {}) | kwargs)
    function = load_function(key, spec, _PARAMETERS[kind], dict.fromkeys(requests) | kwargs)
    return Plugin(f"{key} = {spec}", partial(function, **kwargs), function_digest(spec), requests)


def _imported(spec: str) -> Callable[..., Any] | None:
    with suppress(Exception, SystemExit):  # load_function explains what can't be imported
        return import_function(spec)
    return None


def _without_partials(function: Any) -> Any:
    return _without_partials(function.func) if isinstance(function, partial) else function


def _built_in_name(kind: Kind, function: Any) -> str | None:
    return next((name for name, own in _BUILT_IN[kind].items() if own is _without_partials(function)), None)


def _built_in_options(kind: Kind, function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a built-in function's keyword arguments, which its annotations validate."""
    name, key = _built_in_name(kind, function), f"objective.{kind}_kwargs"
    parameters = inspect.signature(function).parameters
    options = [option for option in parameters if option not in (*_PARAMETERS[kind], *_ON_REQUEST)]
    if unknown := sorted(given.keys() - options):
        remedy = f"it takes {' and '.join(options)}" if options else "it takes none, so remove it"
        raise InputError(f"{key}.{unknown[0]} is not an option of objective.{kind}={name}; {remedy}")
    kwargs = {}
    for option in options:
        if option in given:
            try:
                kwargs[option] = TypeAdapter(parameters[option].annotation).validate_python(given[option])
            except ValidationError as error:
                message = first_validation_error(error)[1].replace("Input should", "it should")
                raise InputError(f"{key}.{option} = {given[option]!r} is not valid: {message}") from error
        elif parameters[option].default is inspect.Parameter.empty:
            raise InputError(f"objective.{kind}={name} needs its {option}; set {key}.{option}")
    return kwargs


def _requests(kind: Kind, function: Callable[..., Any], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    later = list(inspect.signature(function).parameters)[1:]  # the first is the group, whatever its name
    return tuple(name for name in _ON_REQUEST if kind == "advantage" and name in later and name not in kwargs)
