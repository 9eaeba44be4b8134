"""Route each reply to its reward functions, and combine their scores."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from reelrl.errors import InputError, suggest
from reelrl.rewards.arguments import RewardInput
from reelrl.rewards.calling import inspect_function
from reelrl.rewards.custom import BatchScores, Case, CustomRewards, function_sources
from reelrl.rewards.extraction import NoAnswer, Response, find_answers
from reelrl.rewards.grounding import GROUNDING_RULES, grounding_rule
from reelrl.rewards.judge import JudgePrompt, ask_judge
from reelrl.rewards.overlap import thresholded
from reelrl.rewards.rule import accepted_answers, has_truth
from reelrl.rewards.rules import RULES, format_reward, infer_rule, written_span
from reelrl.rewards.values import math_verify_equal
from reelrl.rewards.verl_scorers import check_truth, scorer_for, verl_score, winning_reply
from reelrl.rewards.video_r1 import problem_type
from reelrl.types import Medium, Question, Reward
from reelrl.workers import CallFailed, OutOfTime, WorkerPool, describe

if TYPE_CHECKING:  # every reward worker imports this package, and starts much sooner without the settings
    from reelrl.config.schema import RewardSettings, Settings

NAMES = (*RULES, *GROUNDING_RULES, "format", "judge", "verl", "function", "auto")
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

    Custom functions, the judge, verl's scorers and math-verify run in worker processes under a timeout. A failure
    becomes a Reward with an `error`, and never a score of zero.
    """

    def __init__(self, settings: RewardSettings) -> None:
        _check_routes(settings)
        self._settings, self._names = settings, {name for route in settings.routes.values() for name in route}
        self._judge_prompt = JudgePrompt(settings.judge.prompt if "judge" in self._names else None)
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
        train, overlong = settings.train, self._settings.overlong_buffer
        self._custom.max_steps = train.steps * train.epochs_per_step * train.prompts_per_step // train.mini_batch
        self._max_tokens = overlong.max_tokens or settings.rollout.max_new_tokens * settings.rollout.max_turns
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
        judge_sees_media = "judge" in self._names and self._settings.judge.media
        return judge_sees_media or self._custom.asks_for("media", "image", "images")

    def needs_geometry(self, knows_model: bool) -> bool:
        """Return whether a score depends on `Response.media`. Boxes that are in the ground truth's unit do not."""
        units = self._settings.grounding
        converts = knows_model or units.reply_unit != "auto" or units.truth_unit == "stored_pixels"
        has_boxes = bool(self._names & GROUNDING_RULES.keys() - {"multi_span_iou"})
        return (has_boxes and converts) or "point_accuracy" in self._names or self._custom.asks_for("media_info")

    @property
    def counts_tokens(self) -> bool:
        """Return whether a reward is given the replies' tokens, or their number."""
        return bool(self._settings.overlong_buffer.len) or self._custom.counts_tokens

    def close(self) -> None:
        """Cancel the pending calls, and stop the worker processes."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    def check_sources(self, sources: Collection[str]) -> None:
        """Refuse the sources that go to a verl scorer that is missing, and warn about routes that match no source."""
        for source in sorted(sources):
            self.check_verl_source(source)
        for pattern in self._settings.routes:
            if not any(source == pattern or fnmatchcase(source, pattern) for source in sources):
                log.warning(f"reward.routes has {pattern}, which matches no data_source; {suggest(pattern, sources)}")

    def check_verl_source(self, source: str) -> None:
        """Raise InputError if the source is routed to `verl`, and its scorer is not available."""
        if "verl" in self._named_route(source):
            scorer_for(source)

    def check(self, question: Question) -> None:
        """Raise InputError if the question's rules can't use its ground truth."""
        self._checked_columns.add(tuple(question.extra))
        try:
            for name in self._route(question):
                if name in RULES:
                    RULES[name](question, self._equivalent)
                elif name in GROUNDING_RULES:
                    grounding_rule(name, question, (), self._settings.grounding)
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

    def problem_with_truth(self, question: Question, pixels: tuple[Medium, ...] = ()) -> str | None:
        """Score the ground truth as a reply, and say what is wrong if that does not win. No judge is asked."""
        media = tuple(medium.describe() for medium in pixels)
        if grounded := [name for name in self._named_route(question.source) if name in GROUNDING_RULES]:
            return self._problem_with_coordinates(grounded, question, media)
        try:
            route, truth = self._route(question), accepted_answers(question.answer)
            if "judge" in route or list(route) == ["format"] or ("function" in route and self.compares_samples):
                return None
            answer = " - ".join(truth) if "temporal_iou" in route else truth[0]
        except ValueError:  # `check` has refused it, unless the user's function reads it
            return None
        has_unknown_maximum = "function" in route or problem_type(question.extra) == "free-form"  # ROUGE-2 of one word
        # The user's function may want any one of the usual ways to mark an answer.
        replies = [form.format(answer) for form in (_REPLY_FORMS if "function" in route else ["<answer>{}</answer>"])]
        for reply in [winning_reply(question.source, question.answer)] if "verl" in route else replies:
            group = [(question, Response(reply, media=media, pixels=pixels))]
            if (reward := self._score(group, 0, self._call_batches(group))).error:
                return f"a reward that fails on the ground truth ({reward.error:.200}); try it with `reelrl score`"
            if (reward.accuracy or 0) > (0 if has_unknown_maximum else 0.999):
                break
        else:
            return "a ground truth that does not win when it is the reply; correct the row, or set reward.routes"
        if written_span(question.answer) and not route.keys() & {"temporal_iou", "function", "verl"}:
            return "a ground truth like a time span, which is matched exactly; for overlap, route it to temporal_iou"
        return None

    def _problem_with_coordinates(
        self, names: list[str], question: Question, media: tuple[dict[str, Any], ...]
    ) -> str | None:
        """Say whether the ground truth is off its image. `check` has found all that can be seen without the image."""
        try:
            for name in names:
                grounding_rule(name, question, media, self._settings.grounding)
        except ValueError:
            return "a ground truth that lies outside its image; correct the row, or set reward.grounding.truth_unit"
        return None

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

    def _route(self, question: Question) -> dict[str, float]:
        return {infer_rule(question) if n == "auto" else n: w for n, w in self._named_route(question.source).items()}

    def _named_route(self, source: str) -> dict[str, float]:
        routes, default = self._settings.routes, "function" if self._settings.all_functions else "auto"
        matches = (route for pattern, route in routes.items() if fnmatchcase(source, pattern))
        return routes.get(source) or next(matches, {default: 1.0})

    def _call_batches(self, group: Sequence[Case]) -> BatchScores:
        try:
            return self._custom.call_batches(group) if "function" in self._route(group[0][0]) else {}
        except (ValueError, TypeError):  # `auto` has no rule for the ground truth, which `_score` reports
            return {}

    def _score(self, group: Sequence[Case], index: int, batches: BatchScores) -> Reward:
        """Score one response of a group. `batches` has the results of the functions that were given the whole group."""
        question, response = group[index]
        parts: dict[str, float] = {}
        name, answer, no_answer = "auto", None, None
        try:
            route = self._route(question)
            for name in route:
                if name == "function":
                    parts |= self._custom.parts(group, index, batches)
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
        if not (route := {name: weight for name, weight in route.items() if name in parts}):
            return Reward(error="function: returned None, and no other reward applies to this row")
        total, accuracy = sum(weight * parts[name] for name, weight in route.items()), self._custom.accuracy(parts)
        if self._settings.overlong_buffer.len:
            parts["overlong"] = self._length_penalty(RewardInput(question, response).response_length)
            total += parts["overlong"]
        low, high = self._settings.clamp or (-math.inf, math.inf)
        accuracy = _accuracy(route, parts) if accuracy is None else accuracy
        no_answer = None if answer else no_answer
        return Reward(min(high, max(low, total)), accuracy, parts, answer=answer, no_answer=no_answer)

    def _length_penalty(self, tokens: int) -> float:
        """Return DAPO's soft overlong punishment (arXiv 2503.14476, eq. 13). As in verl, it grows past the limit."""
        overlong = self._settings.overlong_buffer
        assert self._max_tokens, "set_run has not been called"
        excess = tokens - (self._max_tokens - overlong.len)
        return min(0.0, -excess / overlong.len * overlong.penalty_factor)

    def _score_answer(self, name: str, question: Question, response: Response) -> tuple[float, str]:
        """Find the final answer and score it. A reply that offers answers of different worth gets 0."""
        settings = self._settings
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
        scores = self._pool.call(verl_score, case, self._settings.timeout_s)
        return {"verl": scores.pop("score")} | {f"verl/{key}": value for key, value in scores.items()}

    def _ask_math_verify(self, truth: str, answer: str) -> bool:
        return bool(self._pool.call(math_verify_equal, (truth, answer), self._settings.timeout_s))


def _accuracy(route: dict[str, float], parts: dict[str, float]) -> float:
    """Return the mean of the route's parts other than `format`. Of verl's score, only the answer's part counts."""
    graded = ["verl/acc" if name == "verl" else name for name in route if name != "format"] or ["format"]
    return sum(parts[name] for name in graded) / len(graded)


def _check_routes(settings: RewardSettings) -> None:
    for source, route in settings.routes.items():
        for name in route:
            if name not in NAMES:
                raise InputError(f"reward.routes gives {source} the unknown reward {name}; {suggest(name, NAMES)}")
        if "function" in route and not settings.all_functions:
            raise InputError(f"reward.routes sends {source} to your function; set reward.function")
        if "judge" in route and not (settings.judge.url and settings.judge.model):
            raise InputError(f"reward.routes sends {source} to a judge; set reward.judge.url and reward.judge.model")
