"""Route each reply to its reward functions, and combine their scores."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING

from reelrl.errors import InputError, suggest
from reelrl.rewards.custom import KEYWORDS, call_function, check_function
from reelrl.rewards.extraction import NoAnswer, Response, find_answers
from reelrl.rewards.judge import judge
from reelrl.rewards.rule import accepted_answers, has_truth
from reelrl.rewards.rules import RULES, format_reward, infer_rule, written_span
from reelrl.rewards.values import math_verify_equal
from reelrl.rewards.video_r1 import problem_type
from reelrl.types import Question, Reward
from reelrl.workers import START_TIMEOUT_S, CallFailed, OutOfTime, WorkerPool, describe

if TYPE_CHECKING:  # every reward worker imports this package, and starts much sooner without the settings
    from reelrl.config.schema import RewardSettings

NAMES = (*RULES, "format", "judge", "function", "auto")
MAX_ANSWERS = 20  # a reply that words its answer in more ways than this is a list
MAX_RECORDED = 500  # characters of an answer
_REPLY_FORMS = (
    "<think>So.</think><answer>{}</answer>",
    "<think>So.</think> \\boxed{{{}}}",
    "<think>So.</think><answer>\\boxed{{{}}}</answer>",
    "{}",
    "#### {}",
    "Answer: {}",
)
log = logging.getLogger(__name__)


class Scorer:
    """A Scorer computes rewards concurrently.

    Custom functions, the judge and math-verify run in worker processes under a timeout. A failure becomes a Reward with
    an `error`, and never a score of zero.
    """

    def __init__(self, settings: RewardSettings) -> None:
        _check_routes(settings)
        self._settings = settings
        self._pool = WorkerPool(settings.workers, [(check_function, (settings.function,))] if settings.function else [])
        self._equivalent = lru_cache(10_000)(self._ask_math_verify)
        self._threads = ThreadPoolExecutor(settings.workers)
        self._first_timeout = threading.Lock()  # taken by the one timeout that is logged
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
                    RULES[name](question, self._equivalent)
        except (ValueError, TypeError) as error:
            remedy = "set reward.routes" if has_truth(question.answer) else "name its column in data.columns.answer"
            raise InputError(f"{question.origin}: {error}; correct the row, or {remedy}") from error

    def problem_with_truth(self, question: Question) -> str | None:
        """Score the ground truth as a reply, and say what is wrong if that does not win. No judge is asked."""
        try:
            route, truth = self._route(question), accepted_answers(question.answer)
            if "judge" in route or list(route) == ["format"]:
                return None
            answer = " - ".join(truth) if "temporal_iou" in route else truth[0]
        except ValueError:  # `check` has refused it, unless the user's function reads it
            return None
        has_unknown_maximum = "function" in route or problem_type(question.extra) == "free-form"  # ROUGE-2 of one word
        # The user's function may want any one of the usual ways to mark an answer.
        for form in _REPLY_FORMS if "function" in route else ["<answer>{}</answer>"]:
            if (reward := self._score(question, Response(form.format(answer)))).error:
                return f"a reward that fails on the ground truth ({reward.error:.200}); try it with `reelrl score`"
            if (reward.accuracy or 0) > (0 if has_unknown_maximum else 0.999):
                break
        else:
            return "a ground truth that does not win when it is the reply; correct the row, or set reward.routes"
        if written_span(question.answer) and "temporal_iou" not in route and "function" not in route:
            return "a ground truth like a time span, which is matched exactly; for overlap, route it to temporal_iou"
        return None

    def score(self, responses: Iterable[tuple[Question, Response]]) -> list[Reward]:
        """Score the responses concurrently, and return their rewards in order."""
        return list(self._threads.map(lambda pair: self._score(*pair), responses))

    def submit(self, question: Question, response: Response) -> Future[Reward]:
        """Start to score one response on a background thread."""
        return self._threads.submit(self._score, question, response)

    def _route(self, question: Question) -> dict[str, float]:
        routes = self._settings.routes
        matches = (route for pattern, route in routes.items() if fnmatchcase(question.source, pattern))
        route = routes.get(question.source) or next(matches, {"function" if self._settings.function else "auto": 1.0})
        return {infer_rule(question) if n == "auto" else n: w for n, w in route.items()}

    def _score(self, question: Question, response: Response) -> Reward:
        parts: dict[str, float] = {}
        name, answer, no_answer = "auto", None, None
        try:
            route = self._route(question)
            for name in route:
                if name == "function":
                    parts |= self._call_function(question, response)
                elif name == "format":
                    parts[name] = format_reward(response.text)
                else:
                    try:
                        parts[name], answer = self._score_answer(name, question, response)
                    except NoAnswer as reason:
                        parts[name], no_answer = 0.0, str(reason)
        except CallFailed as error:
            if isinstance(error, OutOfTime) and self._first_timeout.acquire(blocking=False):
                log.warning(f"{question.origin}: the {name} reward {error}; if it needs longer, raise reward.timeout_s")
            return Reward(error=f"{name}: {error}")
        except (ValueError, TypeError) as error:
            return Reward(error=f"{name}: {describe(error)}")
        if non_finite := [name for name, value in parts.items() if not math.isfinite(value)]:
            return Reward(error=f"{non_finite[0]}: returned {parts[non_finite[0]]}")
        low, high = self._settings.clamp or (-math.inf, math.inf)
        total = min(high, max(low, sum(weight * parts[name] for name, weight in route.items())))
        return Reward(total, _accuracy(route, parts), parts, answer=answer, no_answer=None if answer else no_answer)

    def _score_answer(self, name: str, question: Question, response: Response) -> tuple[float, str]:
        """Find the final answer and score it. A reply that offers answers of different worth gets 0."""
        if name == "judge":
            answers = find_answers(response)
            case = (self._settings.judge, question.text, "\n".join(answers), question.answer)
            scores = {self._pool.call(judge, case, self._settings.timeout_s)}
        else:
            rule = RULES[name](question, self._equivalent)
            answers = find_answers(response, rule.has_value)
            scores = {rule.score(answer) for answer in answers} if len(answers) <= MAX_ANSWERS else {0.0}
        return scores.pop() if len(scores) == 1 else 0.0, " | ".join(answers)[:MAX_RECORDED]

    def _call_function(self, question: Question, response: Response) -> dict[str, float]:
        settings, text = self._settings, response.transcript or response.text
        case = (settings.function, question.source, text, question.answer, question.extra)
        scores = self._pool.call(call_function, case, settings.timeout_s)
        return {"function": scores.pop("score")} | {f"function/{key}": value for key, value in scores.items()}

    def _ask_math_verify(self, truth: str, answer: str) -> bool:
        return bool(self._pool.call(math_verify_equal, (truth, answer), self._settings.timeout_s))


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
