"""Load the user's own advantage and loss, and check what they return. Importing this does not import torch."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reelrl.config.schema import ObjectiveSettings
from reelrl.errors import InputError, brief
from reelrl.files import file_digests
from reelrl.types import Group
from reelrl.workers import import_function

if TYPE_CHECKING:
    from torch import Tensor

    from reelrl.algo.losses import LossInputs, LossOutputs

_PARAMETERS = {"advantage": ("group",), "loss": ("logprobs", "inputs")}


class LossFailed(InputError):
    """The user's loss failed in the middle of an update, so the weights must not be saved."""


@dataclass(frozen=True)
class Plugin:
    """A Plugin is a function that a setting names as `file.py:name` or `module:name`."""

    setting: str  # as messages quote it: `objective.loss = my.py:loss`
    function: Callable[..., Any]
    digest: str  # of the file that defines it

    def advantage(self, group: Group) -> list[float | None]:
        """Call the function as an advantage estimator."""
        returned = self._call(InputError, group)
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        is_aligned = isinstance(values, list | tuple) and len(values) == len(group.episodes)
        if not is_aligned or not all(v is None or (isinstance(v, Real) and math.isfinite(v)) for v in values):
            raise InputError(
                f"{self.setting} returned {returned!r:.80} for {group.question.origin}; "
                f"return a list with one finite number for each of the group's {len(group.episodes)} episodes"
            )
        return [None if value is None else float(value) for value in values]

    def loss(self, logprobs: "Tensor", inputs: "LossInputs") -> "LossOutputs":
        """Call the function as a policy loss. It may leave out the metrics."""
        returned = self._call(LossFailed, logprobs, inputs)
        losses, metrics = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
        if not _is_like(losses, logprobs) or not isinstance(metrics, Mapping):
            raise LossFailed(
                f"{self.setting} must return a loss for each token, shaped as `logprobs` is, and may add a dict of "
                "metrics; leave the mean to objective.aggregation"
            )
        per_token = {}
        for name, value in metrics.items():
            is_scalar = isinstance(value, Real) or (isinstance(value, type(logprobs)) and not value.ndim)
            if not is_scalar and not _is_like(value, logprobs):
                raise LossFailed(
                    f"{self.setting} returned the metric {name} as neither one number nor one for each token"
                )
            per_token[f"loss/{name}"] = logprobs.new_zeros(logprobs.shape) + value if is_scalar else value
        if logprobs.requires_grad and not losses.requires_grad:
            raise LossFailed(f"{self.setting} returned a loss without a gradient; compute it from `logprobs`")
        return losses, per_token

    def _call(self, failure: type[InputError], *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except Exception as error:  # the user's code may raise anything
            frame = inspect.trace(0)[-1]
            raise failure(
                f"{self.setting} raised {type(error).__name__}: {brief(error)}, at {frame.filename}:{frame.lineno}; "
                "correct the function; docs/objectives.md lists what it is given"
            ) from error


def _is_like(value: Any, tensor: "Tensor") -> bool:
    return isinstance(value, type(tensor)) and value.shape == tensor.shape


def load_plugins(settings: ObjectiveSettings) -> dict[str, Plugin]:
    """Import the functions that `objective.advantage` and `objective.loss` name, by the setting's key."""
    names = {key: getattr(settings, key) for key in _PARAMETERS}
    return {f"objective.{key}": _load(key, name) for key, name in names.items() if ":" in name}


def _load(key: str, name: str) -> Plugin:
    setting = f"objective.{key} = {name}"
    try:
        function = import_function(name)
        inspect.signature(function).bind(*_PARAMETERS[key])
        (digest,) = file_digests([Path(inspect.getfile(inspect.unwrap(getattr(function, "func", function))))])
    except Exception as error:  # importing runs the user's code
        raise InputError(
            f"{setting} can't be used ({type(error).__name__}: {brief(error)}); "
            f"give module:name or file.py:name of a function of ({', '.join(_PARAMETERS[key])})"
        ) from error
    return Plugin(setting, function, digest)
