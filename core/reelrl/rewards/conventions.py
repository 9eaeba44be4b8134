"""Tell from a reward function's signature which trainer it was written for, and what it asks for."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum
from inspect import Parameter
from typing import Any

from reelrl.errors import suggest

VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_KEYWORDS = tuple(f"{keyword}s" for keyword in VERL_KEYWORDS)
TRL_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
# A function in any convention gets these only if it names them, so `**kwargs` holds what its own trainer passes.
EPISODE_KEYWORDS: tuple[str, ...] = ("tool_calls", "response_length", "stop_reason", "turns")
EPISODE_KEYWORDS += ("media", "media_info", "group", "group_index")
# No function would call an option of its own by these names, so an empty default still asks for the value.
_UNMISTAKABLE = ("tool_calls", "stop_reason", "media_info")
EXPECTED = (
    "verl's (data_source, solution_str, ground_truth, extra_info) or (predict_str, ground_truth), "
    "EasyR1's (reward_inputs), or TRL's (completions, **kwargs)"
)


class Convention(Enum):
    """A Convention is a trainer's way to call a reward function. Its value is how messages name it."""

    VERL = "verl's convention"
    POSITIONAL = "verl's positional convention"
    VERL_BATCH = "verl's batch convention"
    EASYR1 = "EasyR1's sequential convention"
    EASYR1_BATCH = "EasyR1's batch convention"
    POSITIONAL_BATCH = "EasyR1's older batch convention"
    TRL = "TRL's convention"

    @property
    def is_batch(self) -> bool:
        """Return whether one call scores a list of replies."""
        return self in (Convention.VERL_BATCH, Convention.EASYR1_BATCH, Convention.POSITIONAL_BATCH, Convention.TRL)

    @property
    def is_easyr1(self) -> bool:
        """Return whether each reply comes as one of EasyR1's dicts."""
        return self in (Convention.EASYR1, Convention.EASYR1_BATCH)

    @property
    def score_keys(self) -> tuple[str, ...]:
        """Return the keys that may hold the reward, best first. EasyR1's older single form has verl's signature."""
        return ("overall",) if self.is_easyr1 else ("score", "overall")

    @property
    def accuracy_keys(self) -> tuple[str, ...]:
        """Return the keys that may hold the accuracy, best first. EasyR1's DAPO reward has an `accuracy` of ±1."""
        return ("accuracy_normalized", "acc", "accuracy") if self.is_easyr1 else ("acc", "accuracy")

    @property
    def result(self) -> str:
        """Describe what the function has to return."""
        if self is Convention.TRL:
            one = "a number or None"
        else:
            one = "a dict with a numeric `overall`" if self.is_easyr1 else "a number or a dict with a numeric score"
        return f"a list that has {one} for each reply" if self.is_batch else one


_KEYWORDS = {
    Convention.VERL: VERL_KEYWORDS,
    Convention.POSITIONAL: ("data_source", "extra_info"),
    Convention.VERL_BATCH: VERL_BATCH_KEYWORDS,
    Convention.TRL: TRL_KEYWORDS,
}
_POSITIONAL_COUNT = {
    Convention.POSITIONAL: 2,
    Convention.POSITIONAL_BATCH: 2,
    Convention.EASYR1: 1,
    Convention.EASYR1_BATCH: 1,
}
_REPLY_PARAMETERS = {
    "solution_str": Convention.VERL,
    "solution_strs": Convention.VERL_BATCH,
    "completions": Convention.TRL,
    "completion_ids": Convention.TRL,
    "prompts": Convention.TRL,
}


@dataclass(frozen=True)
class Signature:
    """A Signature says how a reward function is called."""

    convention: Convention
    keywords: tuple[str, ...]  # those of its convention and of EPISODE_KEYWORDS that it gets
    kept_defaults: tuple[str, ...] = ()  # its own options that happen to have the name of an episode keyword
    # The rest is for TRL's convention.
    columns: tuple[str, ...] = ()  # its other parameters, each of which gets a column
    required_columns: tuple[str, ...] = ()
    takes_all_columns: bool = False
    takes_messages: bool | None = None  # None unless the annotation of `completions` says


def is_factory(function: Callable[..., Any], kwargs: Collection[str]) -> bool:
    """Return whether the function takes options alone, as TRL's `get_*` functions do, and so may return the reward."""
    parameters = inspect.signature(function).parameters
    return (
        (bool(parameters) or inspect.isclass(function))
        and all(
            name in kwargs or (p.default is not p.empty and name not in (*VERL_KEYWORDS, *EPISODE_KEYWORDS))
            for name, p in parameters.items()
        )
        and not parameters.keys() & _REPLY_PARAMETERS.keys()
    )


def read_signature(function: Callable[..., Any], kwargs: Mapping[str, Any], reward_type: Any) -> Signature:
    """Return how to call the function beside the user's `kwargs`, or raise TypeError if that is unclear.

    `reward_type` is the `REWARD_TYPE` of the function's file, or None.
    """
    signature = inspect.signature(function)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    for name in kwargs:
        if not takes_any and name not in signature.parameters:
            raise TypeError(
                f"it has no parameter {name}, which is in its kwargs; {suggest(name, signature.parameters)}"
            )
    named = [p for p in named if p.name not in kwargs]
    convention = _convention(named, takes_any, reward_type)
    by_position = _POSITIONAL_COUNT.get(convention, 0)
    rest = {p.name: p for p in named[by_position:]}
    keywords = [name for name in _KEYWORDS.get(convention, ()) if name in rest or (takes_any and not by_position)]
    asked = [name for name in EPISODE_KEYWORDS if name in rest and _asks_for_value(rest[name])]
    kept_defaults = tuple(name for name in EPISODE_KEYWORDS if name in rest and name not in asked)
    keywords += asked
    others = [p for name, p in rest.items() if name not in keywords]
    required = tuple(p.name for p in others if p.default is p.empty)
    if required and convention is not Convention.TRL:
        unused = {*_KEYWORDS.get(convention, ()), *EPISODE_KEYWORDS} - rest.keys()
        guess = next(filter(None, (get_close_matches(name, unused, n=1, cutoff=0.7) for name in required)), None)
        remedy = f"did you mean {guess[0]}? If not, set it in reward.kwargs" if guess else "set each in reward.kwargs"
        raise TypeError(f"missing a required argument: {', '.join(map(repr, required))}; {remedy}")
    signature.bind(*range(by_position), **dict.fromkeys([*keywords, *required, *kwargs]))
    if convention is not Convention.TRL:
        return Signature(convention, tuple(keywords), kept_defaults)
    annotation = _annotation(rest["completions"]) if "completions" in rest else ""
    has_text, has_messages = (bool(re.search(rf"(?:list|sequence)\[{item}", annotation)) for item in (r"str\]", "list"))
    takes_messages = has_messages if has_text != has_messages else None
    columns = tuple(p.name for p in others)
    return Signature(convention, tuple(keywords), kept_defaults, columns, required, takes_any, takes_messages)


def _asks_for_value(parameter: Parameter) -> bool:
    """Return whether an episode keyword gets its value. One such as `turns=3` is the function's own option."""
    default = parameter.default
    is_placeholder = default is None or (isinstance(default, str | list | tuple) and not default)
    return default is parameter.empty or (is_placeholder and parameter.name in _UNMISTAKABLE)


def _convention(named: list[Parameter], takes_any: bool, reward_type: Any) -> Convention:
    """Return the convention of a function with these parameters, which exclude those that the settings give."""
    required = [p.name for p in named if p.default is p.empty]
    unknown = [name for name in required if name not in (*VERL_KEYWORDS, *EPISODE_KEYWORDS)]
    marks = {_REPLY_PARAMETERS[name]: name for name in required if name in _REPLY_PARAMETERS}
    if len(marks) > 1:
        raise TypeError(f"it needs {' and '.join(f'{name} of {c.value}' for c, name in marks.items())}; keep one")
    if not marks and required[1:2] == ["ground_truths"] and required[0] in {*unknown} - {*VERL_BATCH_KEYWORDS}:
        return Convention.POSITIONAL_BATCH
    fits_easyr1 = bool(unknown) and named[0].name == unknown[0] and not {*required} & {*VERL_KEYWORDS}
    if fits_easyr1 and reward_type is not None:
        if Convention.TRL in marks and takes_any:
            raise TypeError(
                f"its file has EasyR1's REWARD_TYPE, and it takes TRL's {unknown[0]} and **kwargs; "
                "remove REWARD_TYPE for TRL's convention, or rename the parameter for EasyR1's"
            )
        if reward_type not in ("batch", "sequential"):
            raise TypeError(f"its file's REWARD_TYPE is {reward_type!r}; set that to 'batch' or 'sequential'")
        return Convention.EASYR1_BATCH if reward_type == "batch" else Convention.EASYR1
    if marks:
        return next(iter(marks))
    names = [p.name for p in named]
    # Some of TRL's functions give every parameter a default. One that names verl's keywords too stays verl's.
    if {*names} & {"completions", "completion_ids"} and not {*names} & {"solution_str", "data_source", "extra_info"}:
        return Convention.TRL
    if "solution_strs" in names and not takes_any and not {*names} & {*VERL_KEYWORDS}:
        return Convention.VERL_BATCH
    if unknown and names[:2] == [unknown[0], "ground_truth"]:
        return Convention.POSITIONAL
    return _undeclared_easyr1(named[0]) if fits_easyr1 else Convention.VERL


def _undeclared_easyr1(parameter: Parameter) -> Convention:
    """Return the convention of a function of one input whose file has no `REWARD_TYPE`. EasyR1's default is a batch."""
    annotation = _annotation(parameter)
    if re.match(r"dict|mapping|rewardinput$", annotation):
        return Convention.EASYR1
    is_plural = re.search(r"(?:s|batch|list|data)$", parameter.name)
    if re.match(r"list|sequence|iterable", annotation) or (is_plural and annotation in ("", "any")):
        return Convention.EASYR1_BATCH
    raise TypeError(
        f"missing a required argument: {parameter.name!r}; name it solution_str for the reply's text, or give it in "
        "reward.kwargs; for EasyR1's input, set REWARD_TYPE in the file to 'batch' or 'sequential'"
    )


def _annotation(parameter: Parameter) -> str:
    """Return the annotation as lower-case text without module names, or nothing if there is none."""
    annotation = "" if parameter.annotation is parameter.empty else parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\w+\.", "", text).lower()
