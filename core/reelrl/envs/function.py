"""Run an environment that is a function: the user's `env.function`, or the built-in one."""

import asyncio
import inspect
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from numbers import Real
from typing import Any

from reelrl.config import Settings
from reelrl.config.schema import EnvSettings
from reelrl.envs import base
from reelrl.envs.base import ContextOverflow
from reelrl.envs.session import EnvSession, Misuse, Services, dataset_env
from reelrl.envs.tools import Toolbox
from reelrl.errors import InputError
from reelrl.media.geometry import Size
from reelrl.rewards import Scorer
from reelrl.types import Medium, Question, Reward, StopReason
from reelrl.user_code import defined_at, describe_failure, load_function

# Each episode that is in a call holds a thread, also while it waits for one of `tools.workers`. With a small pool,
# those episodes would keep the built-in tools from running. Threads start only as calls overlap.
TOOL_THREADS = 4096
_RESULTS = "return a finite number, a reelrl.Reward, or None to have the configured reward score the episode"


def load_env(settings: EnvSettings) -> Callable[..., Any]:
    """Return the function that runs an episode, or raise InputError if `env.function` names no such function."""
    if not settings.function:
        return dataset_env
    function = load_function("env.function", settings.function, ("question", "session"), settings.kwargs)
    # A lambda, a decorator or an object may return a coroutine, so those show what they are only when they are called.
    is_plain = inspect.isfunction(function) and function.__name__ != "<lambda>" and not hasattr(function, "__wrapped__")
    if is_plain and not inspect.iscoroutinefunction(function):
        raise InputError(
            f"env.function = {settings.function} can't be used; the function at {defined_at(function)} must be an "
            "`async def` that awaits the session's calls"
        )
    return function


class FunctionEnv:
    """A FunctionEnv calls the function for each episode. What that raises is the episode's reward error."""

    max_concurrency: int | None = None

    def __init__(
        self,
        stack: ExitStack,
        settings: Settings,
        toolbox: Toolbox,
        scorer: Scorer,
        view_size: Callable[[Medium], Size],
    ) -> None:
        self._function, self._settings = load_env(settings.env), settings.env
        self._services = Services(settings, toolbox, scorer, view_size, threads := ThreadPoolExecutor(TOOL_THREADS))
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)

    async def run(self, question: Question, session: base.Session) -> Reward | Scorer:
        calls = _SessionCalls(self._settings.timeout_s if self._settings.function else None)
        public = EnvSession(question, session, self._services, calls.guard)
        try:
            async with calls.deadline:
                result = await self._call(question, public)
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            result = error
        if isinstance(calls.failure, ContextOverflow):
            return Reward(error="the engine gave no tokens")
        if calls.failure:  # of the engine or the data, so the environment can neither cause nor hide it
            raise calls.failure
        if isinstance(result, Misuse):
            raise self._wrong(f"went wrong: {describe_failure(result).partition(': ')[2]}") from result
        if calls.deadline.expired():
            session.record(StopReason.TIMEOUT)
            return Reward(error=f"env.function: no call of the session for {calls.limit_s:g} s, its env.timeout_s")
        if isinstance(result, BaseException):
            if not self._settings.function:
                raise result
            session.record(StopReason.ERROR)
            return Reward(error=f"env.function: {describe_failure(result)}")
        if calls.is_busy:
            raise self._wrong("returned while a call of its session was running; await each call")
        if isinstance(result, Reward) and result.error:
            return replace(result, value=None, accuracy=None)
        if not public.question:
            raise self._wrong("returned before the model had replied; first await session.start(question)")
        return self._services.scorer if result is None else self._as_reward(result, question)

    async def _call(self, question: Question, session: EnvSession) -> Any:
        pending = self._function(question, session, **self._settings.kwargs)
        if not inspect.isawaitable(pending):
            raise Misuse("it is a plain function; define it with `async def`, and await the session's calls")
        result, asked = await pending, session.question or question
        # A group is scored against its row's ground truth, so an episode with another is scored on its own.
        has_own_truth = asked.answer is not question.answer or asked.extra is not question.extra
        return await session.score() if result is None and has_own_truth else result

    def _as_reward(self, result: Any, question: Question) -> Reward:
        reward = result if isinstance(result, Reward) else Reward(result)
        accuracy = reward.value if reward.accuracy is None else reward.accuracy
        numbers = [_as_number(value) for value in (reward.value, accuracy, *reward.parts.values())]
        if not all(map(math.isfinite, numbers)):
            raise self._wrong(f"returned {result!r:.80} for {question.origin}; {_RESULTS}")
        parts = dict(zip(map(str, reward.parts), numbers[2:], strict=True))
        return replace(reward, value=numbers[0], accuracy=numbers[1], parts=parts)

    def _wrong(self, problem: str) -> InputError:
        return InputError(f"env.function = {self._settings.function}, at {defined_at(self._function)}, {problem}")


def _as_number(value: Any) -> float:
    """Return a number of Python's, NumPy's or torch's as a float, and anything else as NaN."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return float(value) if isinstance(value, Real) else math.nan


class _SessionCalls:
    """This watches one episode's calls of its session. It keeps their failure, and limits the time between them."""

    def __init__(self, limit_s: float | None) -> None:
        self.limit_s, self.deadline = limit_s, asyncio.timeout(limit_s)
        self.failure: Exception | None = None
        self.is_busy = False

    def guard(self) -> Iterator[None]:
        """Run one call, which does not count against the environment's time."""
        if self.is_busy:
            raise Misuse("the session was called while another call ran; await its calls one at a time")
        if self.failure:
            raise self.failure
        self.is_busy = True
        self.deadline.reschedule(None)
        try:
            yield
        except Exception as error:
            self.failure = error
            raise
        finally:
            self.is_busy = False
            if self.limit_s:
                self.deadline.reschedule(asyncio.get_running_loop().time() + self.limit_s)
