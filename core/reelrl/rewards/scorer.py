"""Route each reply to its reward functions, and combine their scores."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

from reelrl.errors import InputError
from reelrl.rewards.arguments import RewardInput
from reelrl.rewards.calling import inspect_function
from reelrl.rewards.custom import BatchScores, Case, CustomRewards, CustomScores, function_sources
from reelrl.rewards.extraction import NoAnswer, Response, find_answers
from reelrl.rewards.grounding import grounding_rule
from reelrl.rewards.grounding_rules import GROUNDING_RULES
from reelrl.rewards.judge import JudgePrompt, ask_judge
from reelrl.rewards.overlap import thresholded
from reelrl.rewards.routes import Route, Routes
from reelrl.rewards.rule import has_truth
from reelrl.rewards.rules import RULES, format_reward
from reelrl.rewards.values import math_verify_equal
from reelrl.rewards.verl_scorers import check_truth, verl_score
from reelrl.types import Question, Reward
from reelrl.workers import CallFailed, OutOfTime, WorkerPool, describe

if TYPE_CHECKING:  # every reward worker imports this package, and starts much sooner without the settings
    from reelrl.config.schema import RewardSettings, Settings

MAX_ANSWERS = 20  # a reply that words its answer in more ways than this is a list
MAX_RECORDED = 500  # characters of an answer
log = logging.getLogger(__name__)


class Scorer:
    """A Scorer computes rewards concurrently.

    Custom functions, the judge, verl's scorers and math-verify run in worker processes under a timeout. A failure
    becomes a Reward with an `error`, and never a score of zero.
    """

    def __init__(self, settings: RewardSettings) -> None:
        self.settings, self.routes = settings, Routes(settings)
        self._judge_prompt = JudgePrompt(settings.judge.prompt if "judge" in self.routes.names else None)
        self._pool = WorkerPool(settings.workers, [(inspect_function, source) for source in function_sources(settings)])
        self._equivalent = lru_cache(10_000)(self._ask_math_verify)
        self._threads = ThreadPoolExecutor(settings.workers)
        self._first_timeout = threading.Lock()  # taken by the one timeout that is logged
        self._max_tokens = settings.overlong_buffer.max_tokens
        self._checked_columns: set[tuple[str, ...]] = set()  # of each row that `check` has seen
        try:
            self._custom = CustomRewards(settings, self._pool)
        except BaseException:
            self.close()
            raise
        self.function_digest = self._custom.digest + self._judge_prompt.digest

    def set_run(self, settings: Settings) -> None:
        """Take the longest reply, for the length penalty, and the number of optimizer steps, for TRL's functions."""
        overlong = self.settings.overlong_buffer
        self._custom.max_steps = settings.train.optimizer_steps
        self._max_tokens = overlong.max_tokens or settings.rollout.max_sampled_tokens
        if overlong.len > self._max_tokens:
            raise InputError(
                f"reward.overlong_buffer.len is more than the {self._max_tokens} tokens of the longest reply; "
                "lower it, or set reward.overlong_buffer.max_tokens"
            )

    @property
    def needs_group(self) -> bool:
        """Return whether a group's episodes have to be scored together."""
        return self._custom.needs_group

    @property
    def compares_samples(self) -> bool:
        """Return whether a function asks for the other episodes of the group."""
        return self._custom.asks_for("group")

    @property
    def needs_media(self) -> bool:
        """Return whether a reward reads `Response.pixels`."""
        judge_sees_media = "judge" in self.routes.names and self.settings.judge.media
        return judge_sees_media or self._custom.asks_for("media", "image", "images")

    def needs_geometry(self, knows_model: bool) -> bool:
        """Return whether a score depends on `Response.media`. Boxes that are in the ground truth's unit do not."""
        units = self.settings.grounding
        converts = knows_model or units.reply_unit != "auto" or units.truth_unit == "stored_pixels"
        has_boxes = bool(self.routes.names & GROUNDING_RULES.keys() - {"multi_span_iou"})
        return (has_boxes and converts) or "point_accuracy" in self.routes.names or self._custom.asks_for("media_info")

    @property
    def counts_tokens(self) -> bool:
        """Return whether a reward is given the replies' tokens, or their number."""
        return bool(self.settings.overlong_buffer.len) or self._custom.counts_tokens

    def close(self) -> None:
        """Cancel the pending calls, and stop the worker processes."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    def check(self, question: Question) -> None:
        """Raise InputError if the question's rules can't use its ground truth."""
        self._checked_columns.add(tuple(question.extra))
        try:
            for name in self.routes.for_question(question):
                if name in RULES:
                    RULES[name](question, self._equivalent)
                elif name in GROUNDING_RULES:
                    grounding_rule(name, question, (), self.settings.grounding)
                elif name == "verl":
                    check_truth(question.source, question.answer)
                elif name == "judge":
                    self._judge_prompt.text(question, Response(""), "")
        except (ValueError, TypeError) as error:
            remedy = "set reward.routes" if has_truth(question.answer) else "name its column in data.columns.answer"
            raise InputError(f"{question.origin}: {error}; correct the row, or {remedy}") from error

    def check_columns(self, columns: Collection[str] = ()) -> None:
        """Raise InputError if a function needs a column that is neither among these nor in a row that was checked."""
        if columns or self._checked_columns:
            self._custom.set_columns(frozenset(columns).union(*self._checked_columns))

    def score(self, cases: Iterable[Case]) -> list[Reward]:
        """Score the responses concurrently, each as a group of one, and return their rewards in order."""
        return self.score_groups([[case] for case in cases])

    def score_groups(self, groups: Sequence[Sequence[Case]]) -> list[Reward]:
        """Score the groups concurrently, and return all their rewards in order."""
        batches = zip(groups, self._threads.map(self._call_batches, groups), strict=True)
        futures = [
            self._threads.submit(self._score, group, n, own) for group, own in batches for n in range(len(group))
        ]
        return [future.result() for future in futures]

    async def score_group(self, question: Question, responses: Sequence[Response]) -> list[Reward]:
        """Score the responses to one question on background threads."""
        group, run = [(question, response) for response in responses], asyncio.get_running_loop().run_in_executor
        batches = await run(self._threads, self._call_batches, group) if self.needs_group else {}
        return await asyncio.gather(*(run(self._threads, self._score, group, n, batches) for n in range(len(group))))

    def _call_batches(self, group: Sequence[Case]) -> BatchScores:
        try:
            return self._custom.call_batches(group) if "function" in self.routes.for_question(group[0][0]) else {}
        except (ValueError, TypeError):  # `auto` has no rule for the ground truth, which `_score` reports
            return {}

    def _score(self, group: Sequence[Case], index: int, batches: BatchScores) -> Reward:
        """Score one response of a group. `batches` has the results of the functions that were given the whole group."""
        question, response = group[index]
        parts: dict[str, float] = {}
        name, answer, no_answer, custom = "auto", None, None, CustomScores()
        try:
            route = self.routes.for_question(question)
            for name in route:
                if name == "function":
                    custom = self._custom.score(group, index, batches)
                    parts |= custom.parts
                elif name == "verl":
                    parts |= self._verl_parts(question, response)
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
        if not route.keys() & parts.keys():
            return Reward(error="function: returned None, and no other reward applies to this row")
        total = sum(weight * parts[name] for name, weight in route.items() if name in parts)
        if self.settings.overlong_buffer.len:
            parts["overlong"] = self._length_penalty(RewardInput(question, response).response_length)
            total += parts["overlong"]
        low, high = self.settings.clamp or (-math.inf, math.inf)
        accuracy = _accuracy(route, parts, custom)
        no_answer = None if answer else no_answer
        return Reward(min(high, max(low, total)), accuracy, parts, None, answer, no_answer, custom.not_applicable)

    def _length_penalty(self, tokens: int) -> float:
        """Return DAPO's soft overlong punishment (arXiv 2503.14476, eq. 13). As in verl, it grows past the limit."""
        overlong = self.settings.overlong_buffer
        assert self._max_tokens, "set_run has not been called"
        excess = tokens - (self._max_tokens - overlong.len)
        return min(0.0, -excess / overlong.len * overlong.penalty_factor)

    def _score_answer(self, name: str, question: Question, response: Response) -> tuple[float, str]:
        """Find the final answer and score it. A reply that offers answers of different worth gets 0."""
        settings = self.settings
        if name in GROUNDING_RULES:
            score, answer = grounding_rule(name, question, response.media, settings.grounding).score(response)
            scores, answers = {score}, [answer]
        elif name == "judge":
            answers = find_answers(response)
            media = response.pixels[: len(question.media)] if settings.judge.media else ()
            messages = self._judge_prompt.messages(question, response, "\n".join(answers), media)
            scores = {self._pool.call(ask_judge, (settings.judge, messages, settings.timeout_s), settings.timeout_s)}
        else:
            rule = RULES[name](question, self._equivalent)
            answers = find_answers(response, rule.has_value)
            scores = {rule.score(answer) for answer in answers} if len(answers) <= MAX_ANSWERS else {0.0}
            if name == "temporal_iou":
                scores = {thresholded(score, settings.grounding.iou_threshold) for score in scores}
        return scores.pop() if len(scores) == 1 else 0.0, " | ".join(answers)[:MAX_RECORDED]

    def _verl_parts(self, question: Question, response: Response) -> dict[str, float]:
        case = (question.source, RewardInput(question, response).solution_str, question.answer)
        scores = self._pool.call(verl_score, case, self.settings.timeout_s)
        return {"verl": scores.pop("score")} | {f"verl/{key}": value for key, value in scores.items()}

    def _ask_math_verify(self, truth: str, answer: str) -> bool:
        return bool(self._pool.call(math_verify_equal, (truth, answer), self.settings.timeout_s))


def _accuracy(route: Route, parts: dict[str, float], custom: CustomScores) -> float | None:
    """Return the mean of the parts that grade the answer, or None if none applied. `format` does only on its own."""
    if custom.accuracy is not None:
        return custom.accuracy
    graded = ["verl/acc" if name == "verl" else name for name in route if name != "format"] or ["format"]
    values = [parts[name] for name in graded if name != "function" or custom.grades_answer]
    return sum(values) / len(values) if values else None
