"""Score replies with the user's reward functions, which run in worker processes, and sum their results."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from reelrl.errors import InputError, suggest
from reelrl.files import joint_digest
from reelrl.rewards.arguments import RewardInput, build_arguments, trl_row
from reelrl.rewards.calling import FunctionInfo, Scores, WrongResult, call_function, inspect_function
from reelrl.rewards.conventions import Convention, Signature
from reelrl.rewards.extraction import Response
from reelrl.rewards.grounding import RowGrounding
from reelrl.types import Question
from reelrl.workers import START_TIMEOUT_S, CallFailed, WorkerPool

if TYPE_CHECKING:
    from reelrl.config.schema import RewardSettings

Case = tuple[Question, Response]
BatchScores = dict[int, list[Scores] | CallFailed]  # of a group's replies, by the number of each batch function
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Function:
    label: str  # the setting that names it, for messages
    source: tuple[str, str]  # its `file.py:name`, and its keyword arguments as JSON
    weight: float
    info: FunctionInfo

    @property
    def signature(self) -> Signature:
        return self.info.signature


@dataclass(frozen=True)
class CustomScores:
    """CustomScores is what the user's functions say of one reply."""

    parts: dict[str, float] = field(default_factory=dict)  # `function` is the weighted sum, if any function applies
    not_applicable: tuple[str, ...] = ()  # the parts for which a function gave None
    accuracy: float | None = None  # a function's `acc` or `accuracy`, or the score of one with that in its name
    grades_answer: bool = False  # whether the sum may stand for the accuracy


class CustomRewards:
    """CustomRewards calls each of the user's functions in its own convention."""

    def __init__(self, settings: RewardSettings, pool: WorkerPool) -> None:
        """Import the functions in one of the pool's workers, and raise InputError for one that can't be used."""
        self._settings, self._pool = settings, pool
        self._functions = [
            self._inspect(source, entry.weight)
            for source, entry in zip(function_sources(settings), settings.all_functions, strict=True)
        ]
        self._columns: frozenset[str] = frozenset()
        self.max_steps = 1
        digests = [function.info.digest for function in self._functions]
        self.digest = joint_digest(digests) if len(digests) > 1 else "".join(digests)

    def _inspect(self, source: tuple[str, str], weight: float) -> _Function:
        label = f"reward.function = {source[0]}" if self._settings.function else f"{source[0]} in reward.functions"
        if ":" not in source[0]:
            raise InputError(
                f"{label} can't be used: give module:name or file.py:name, "
                "or name a built-in rule in a route, as in reward.routes={'*': math}"
            )
        try:
            info = self._pool.call(inspect_function, source, START_TIMEOUT_S)
        except CallFailed as error:
            raise InputError(f"{label} can't be used: {error}") from error
        if isinstance(info, str):
            raise InputError(f"{label} can't be used: {info}")
        function = _Function(label, source, weight, info)
        for name in info.signature.kept_defaults:
            log.warning(f"{info.location}: {name} keeps its default; to get the episode's {name}, remove the default")
        if info.signature.convention is not Convention.VERL:
            special = ", and its text keeps the special tokens" * self._keeps_special_tokens(function)
            log.info(f"{source[0]} is called in {info.signature.convention.value}{special}")
        return function

    def asks_for(self, *names: str) -> bool:
        """Return whether a function takes one of these keywords or columns."""
        return any({*names} & {*f.signature.keywords, *f.signature.columns} for f in self._functions)

    @property
    def needs_group(self) -> bool:
        """Return whether a function has to wait for the whole group."""
        return self.asks_for("group", "group_index") or any(f.signature.convention.is_batch for f in self._functions)

    @property
    def counts_tokens(self) -> bool:
        """Return whether a function is given the replies' tokens, or their number."""
        is_easyr1 = any(function.signature.convention.is_easyr1 for function in self._functions)
        return is_easyr1 or self.asks_for("response_length", "completion_ids", "group")

    def set_columns(self, columns: frozenset[str]) -> None:
        """Raise InputError if a function needs a column that is not among these. A row that lacks one gives None."""
        self._columns, usual = columns, trl_row(Question("", "", (), (), None))
        for function in self._functions:
            for name in function.signature.required_columns:
                if name not in columns and name not in usual:
                    remedy = suggest(name, columns, "add the column, or give the argument in reward.kwargs")
                    raise InputError(
                        f"{function.label} can't be used: the function at {function.info.location} takes the column "
                        f"{name}, which none of the checked rows has; {remedy}"
                    )

    def call_batches(self, group: Sequence[Case]) -> BatchScores:
        """Give the whole group to each function that takes a batch."""
        found: BatchScores = {}
        for number, function in enumerate(self._functions):
            if function.signature.convention.is_batch:
                try:
                    found[number] = self._call(function, group, range(len(group)))
                except CallFailed as error:
                    found[number] = error
        return found

    def score(self, group: Sequence[Case], index: int, batches: BatchScores) -> CustomScores:
        """Return one reply's scores from all the functions."""
        found: Scores = {}
        weighted, accuracies, by_name = list[float](), list[float | None](), Scores()
        for number, function in enumerate(self._functions):
            if isinstance(batch := batches.get(number), CallFailed):
                raise batch
            scores = dict(batch[index] if batch else self._call(function, group, [index])[0])
            prefix = f"function/{self._name(number)}" if self._settings.functions else "function"
            score = found[prefix] = by_name[prefix] = scores.pop("score", None)
            if score is not None:
                weighted.append(function.weight * score)
            found |= {f"{prefix}/{key}": value for key, value in scores.items()}
            accuracies += [scores[key] for key in function.signature.convention.accuracy_keys if key in scores]
        found = {"function": sum(weighted) if weighted else None} | found
        accuracies += [score for name, score in by_name.items() if "accuracy" in name]
        graders = [score for name, score in by_name.items() if "format" not in name] or list(by_name.values())
        return CustomScores(
            parts={name: value for name, value in found.items() if value is not None},
            not_applicable=tuple(name for name, value in found.items() if value is None),
            accuracy=next((value for value in accuracies if value is not None), None),
            grades_answer=not accuracies and any(score is not None for score in graders),
        )

    def _name(self, number: int) -> str:
        """Return the function's name in the metrics, with its place in the list if an earlier one has the same."""
        *earlier, name = (function.info.name for function in self._functions[: number + 1])
        return f"{name}_{number + 1}" if name in earlier else name

    def _keeps_special_tokens(self, function: _Function) -> bool:
        """Return whether the text keeps its special tokens. DeepEyes' functions find a tool's images by them."""
        signature, setting = function.signature, self._settings.special_tokens
        is_deepeyes = signature.convention is Convention.POSITIONAL and "extra_info" in signature.keywords
        return is_deepeyes if setting is None else setting

    def _call(self, function: _Function, group: Sequence[Case], indices: Sequence[int]) -> list[Scores]:
        special_tokens, responses = self._keeps_special_tokens(function), [response for _, response in group]
        inputs = [RewardInput(*group[index], special_tokens, responses, index) for index in indices]
        arguments = build_arguments(function.signature, inputs, self._columns, self.max_steps)
        call = (
            *function.source,
            *arguments,
            len(inputs),
            RowGrounding.of(inputs[0].question, self._settings.grounding),
        )
        result = self._pool.call(call_function, call, self._settings.timeout_s * len(inputs))
        if not isinstance(result, WrongResult):
            return list(result)
        if function.signature.convention is Convention.VERL:  # these may return None for a reply that they can't score
            raise CallFailed(result.message)
        raise InputError(f"{function.label} can't be used: {result.message}")


def function_sources(settings: RewardSettings) -> list[tuple[str, str]]:
    """Return what a worker needs to load each function: its `file.py:name`, and its keyword arguments as JSON."""
    return [(entry.function, json.dumps(entry.kwargs)) for entry in settings.all_functions]
