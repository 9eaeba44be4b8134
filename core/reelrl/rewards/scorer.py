"""Route each reply to its reward functions, and combine their scores."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from reelrl.errors import InputError, suggest
from reelrl.rewards.custom import KEYWORDS, call_function, check_function
from reelrl.rewards.judge import judge
from reelrl.rewards.rules import RULES, has_truth, infer_rule, maths
from reelrl.types import Question, Reward
from reelrl.workers import START_TIMEOUT_S, CallFailed, WorkerPool, describe

if TYPE_CHECKING:  # every reward worker imports this package, and starts much sooner without the settings
    from reelrl.config.schema import RewardSettings

NAMES = (*RULES, "judge", "function", "auto")
log = logging.getLogger(__name__)


def _warm_up(function: str | None) -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-outs are off
    if function:
        check_function(function)


class Scorer:
    """A Scorer computes rewards concurrently.

    Custom functions, the judge and math-verify run in worker processes under a timeout. A failure becomes a Reward with
    an `error`, and never a score of zero.
    """

    def __init__(self, settings: RewardSettings) -> None:
        _check_routes(settings)
        self._settings = settings
        self._pool = WorkerPool(settings.workers, [(_warm_up, (settings.function,))])
        self._threads = ThreadPoolExecutor(settings.workers)
        self.function_digest = ""
        if settings.function:
            try:
                self.function_digest = self._pool.call(check_function, (settings.function,), START_TIMEOUT_S)
            except CallFailed as error:
                self.close()
                raise InputError(
                    f"reward.function = {settings.function} can't be used ({error}); "
                    f"give module:name or file.py:name of a function of {', '.join(KEYWORDS)}"
                ) from error

    def close(self) -> None:
        """Cancel the pending calls, and stop the worker processes."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    def check_sources(self, sources: Collection[str]) -> None:
        """Warn about routes that match no data source, since a typo would leave a source on the default reward."""
        for pattern in self._settings.routes:
            if not any(source == pattern or fnmatchcase(source, pattern) for source in sources):
                log.warning(f"reward.routes has {pattern}, which matches no data_source; {suggest(pattern, sources)}")

    def check(self, question: Question) -> None:
        """Raise InputError if the question's rules can't use its ground truth."""
        try:
            for name in self._route(question):
                if name in RULES:
                    (RULES["exact"] if name == "math" else RULES[name])("", question.answer, question.extra)
        except (ValueError, TypeError) as error:
            remedy = "set reward.routes" if has_truth(question.answer) else "name its column in data.columns.answer"
            raise InputError(f"{question.origin}: {error}; correct the row, or {remedy}") from error

    def score(self, replies: Sequence[tuple[Question, str] | tuple[Question, str, str]]) -> list[Reward]:
        """Score each (question, reply) or (question, reply, whole) like `submit`, and return the rewards in order."""
        return list(self._threads.map(lambda pair: self._score(*pair), replies))

    def submit(self, question: Question, reply: str, whole: str | None = None) -> Future[Reward]:
        """Start scoring one reply on a background thread, and return its future.

        `whole` is the transcript of the episode, tool results included. A custom function gets it instead of `reply`.
        """
        return self._threads.submit(self._score, question, reply, whole)

    def _route(self, question: Question) -> dict[str, float]:
        routes = self._settings.routes
        matches = (route for pattern, route in routes.items() if fnmatchcase(question.source, pattern))
        route = routes.get(question.source) or next(matches, {"function" if self._settings.function else "auto": 1.0})
        return {infer_rule(question.answer, question.extra) if n == "auto" else n: w for n, w in route.items()}

    def _score(self, question: Question, reply: str, whole: str | None = None) -> Reward:
        parts: dict[str, float] = {}
        name = "auto"
        try:
            route = self._route(question)
            for name in route:
                parts |= self._score_part(name, question, whole if whole and name == "function" else reply)
        except CallFailed as error:
            return Reward(error=f"{name}: {error}")
        except (ValueError, TypeError) as error:
            return Reward(error=f"{name}: {describe(error)}")
        if non_finite := [name for name, value in parts.items() if not math.isfinite(value)]:
            return Reward(error=f"{non_finite[0]}: returned {parts[non_finite[0]]}")
        low, high = self._settings.clamp or (-math.inf, math.inf)
        total = min(high, max(low, sum(weight * parts[name] for name, weight in route.items())))
        return Reward(total, _accuracy(route, parts), parts)

    def _score_part(self, name: str, question: Question, reply: str) -> dict[str, float]:
        settings, case = self._settings, (reply, question.answer, question.extra)
        if name == "function":
            scores = self._pool.call(call_function, (settings.function, question.source, *case), settings.timeout_s)
            return {name: scores.pop("score")} | {f"{name}/{key}": value for key, value in scores.items()}
        if name == "judge":
            return {name: self._pool.call(judge, (settings.judge, question.text, *case[:2]), settings.timeout_s)}
        if name == "math":
            return {name: self._pool.call(maths, case, settings.timeout_s)}
        return {name: RULES[name](*case)}


def _accuracy(route: dict[str, float], parts: dict[str, float]) -> float:
    """Return the custom function's `acc` or `accuracy`, or else the mean of all the parts except `format`."""
    for key in ("function/acc", "function/accuracy"):
        if key in parts:
            return parts[key]
    graded = [name for name in route if name != "format"] or ["format"]
    return sum(parts[name] for name in graded) / len(graded)


def _check_routes(settings: RewardSettings) -> None:
    for source, route in settings.routes.items():
        for name in route:
            if name not in NAMES:
                raise InputError(f"reward.routes gives {source} the unknown reward {name}; {suggest(name, NAMES)}")
        if "function" in route and not settings.function:
            raise InputError(f"reward.routes sends {source} to your function; set reward.function")
        if "judge" in route and not (settings.judge.url and settings.judge.model):
            raise InputError(f"reward.routes sends {source} to a judge; set reward.judge.url and reward.judge.model")
