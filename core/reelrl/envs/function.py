"""Run an environment that is a function: the user's `env.function`, or the built-in one."""

import asyncio
import inspect
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from reelrl.config import Settings
from reelrl.config.schema import EnvSettings
from reelrl.envs import base
from reelrl.envs.base import ContextOverflow
from reelrl.envs.sandbox import SandboxError
from reelrl.envs.session import EnvSession, Misuse, Services, dataset_env
from reelrl.envs.tools import Toolbox
from reelrl.errors import InputError
from reelrl.media.geometry import Size
from reelrl.rewards import Scorer
from reelrl.types import Medium, Question, Reward, StopReason
from reelrl.user_code import as_number, defined_at, describe_failure, load_function

if TYPE_CHECKING:
    from reelrl.envs.proxy import ChatProxy

# Each episode that is in a call holds a thread, also while it waits for one of `tools.workers`. With a small pool,
# those episodes would keep the built-in tools from running. Threads start only as calls overlap.
TOOL_THREADS = 4096
POLL_S = 0.05  # the most that one blocking call on the event loop costs an episode of its time limit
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


def _open_proxy(stack: ExitStack, settings: Settings) -> "ChatProxy":
    from reelrl.envs.proxy import ChatProxy  # the base install has no HTTP server

    return ChatProxy(stack, settings)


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
        threads, proxy = ThreadPoolExecutor(TOOL_THREADS), partial(_open_proxy, stack.enter_context(ExitStack()))
        self._services = Services(settings, toolbox, scorer, view_size, threads, cache(partial(proxy, settings)))
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)

    async def run(self, question: Question, session: base.Session) -> Reward | Scorer:
        calls = _SessionCalls(self._settings.timeout_s if self._settings.function else None)
        public = EnvSession(question, session, self._services, calls.guard, scores := list[Reward]())
        try:
            async with calls.deadline:
                calls.start_clock()
                result = await self._call(question, public)
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            result = error
        finally:
            calls.close()
        if isinstance(calls.failure, ContextOverflow):
            return Reward(error="the engine gave no tokens")
        if isinstance(calls.failure, SandboxError):
            session.record(StopReason.ERROR)
            return Reward(error=f"the python tool failed: {calls.failure}")
        if calls.failure:  # of the engine or the data, so the environment can neither cause nor hide it
            raise calls.failure
        if isinstance(result, Misuse):
            raise self._wrong(f"went wrong: {describe_failure(result).partition(': ')[2]}") from result
        has_failed = isinstance(result, BaseException) or (isinstance(result, Reward) and result.error)
        if self._settings.function and (has_failed or calls.deadline.expired()):
            await session.encode_prompt()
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
            is_rewards = any(result.error == score.error for score in scores)
            if not public.question:
                session.record(StopReason.ERROR)
            problem = result.error if is_rewards else f"env.function: {result.error}"
            return replace(result, value=None, accuracy=None, error=problem)
        if not public.question:
            raise self._wrong("returned before the model had replied; first await session.start(question)")
        return self._services.scorer if result is None else self._as_reward(result, question, scores)

    async def _call(self, question: Question, session: EnvSession) -> Any:
        pending = self._function(question, session, **self._settings.kwargs)
        if not inspect.isawaitable(pending):
            raise Misuse("it is a plain function; define it with `async def`, and await the session's calls")
        result, asked = await pending, session.question or question
        # A group is scored against its row's ground truth, so an episode with another is scored on its own.
        has_own_truth = asked.answer is not question.answer or asked.extra is not question.extra
        return await session.score() if result is None and has_own_truth else result

    def _as_reward(self, result: Any, question: Question, scores: list[Reward]) -> Reward:
        """Check the function's result. `scores` are those that it got from `session.score`."""

        def checked(value: Any, what: str, remedy: str = "give it one finite number") -> float:
            if (number := as_number(value)) is None or not math.isfinite(number):
                raise self._wrong(f"returned {value!r:.80}{what} for {question.origin}; {remedy}")
            return number

        reward = result if isinstance(result, Reward) else Reward(result)
        value = checked(reward.value, " as a Reward's value" * (reward is result), _RESULTS)
        parts = {str(name): checked(part, f" as the part {name}") for name, part in reward.parts.items()}
        is_ungraded = scores and scores[-1].accuracy is None and reward is result  # by the configured reward
        accuracy = None if is_ungraded else value
        if reward.accuracy is not None:
            accuracy = checked(reward.accuracy, " as the accuracy")
        configured = self._services.settings.reward
        for name, is_set in (("overlong_buffer", configured.overlong_buffer.len), ("clamp", configured.clamp)):
            if is_set and not scores:
                self._services.warn_once(
                    f"reward.{name} does not apply to a reward that env.function computes itself; "
                    "apply it there, or return None to have the configured reward score the episode"
                )
        return replace(reward, value=value, accuracy=accuracy, parts=parts)

    def _wrong(self, problem: str) -> InputError:
        return InputError(f"env.function = {self._settings.function}, at {defined_at(self._function)}, {problem}")


class _SessionCalls:
    """This watches one episode's calls of its session. It keeps their failure, and limits the time between them."""

    def __init__(self, limit_s: float | None) -> None:
        self.limit_s, self.deadline = limit_s, asyncio.timeout(None)
        self._poll: asyncio.TimerHandle | None = None
        self.failure: Exception | None = None
        self.is_busy, self._is_open = False, True

    def start_clock(self) -> None:
        """Count the limit down in short polls. Other episodes may block the loop, and that delays only one poll."""
        if self.limit_s and self._is_open and not self.deadline.expired():
            self._count_down(self.limit_s)

    def stop_clock(self) -> None:
        if self._poll:
            self._poll.cancel()

    def close(self) -> None:
        """Stop the clock for good, since a call that was not awaited may end after the episode."""
        self.stop_clock()
        self._is_open = False

    def _count_down(self, left_s: float) -> None:
        loop = asyncio.get_running_loop()
        if left_s > 0:
            self._poll = loop.call_later(min(left_s, POLL_S), self._count_down, left_s - POLL_S)
        else:
            self.deadline.reschedule(loop.time())

    def guard(self) -> Iterator[None]:
        """Run one call, which does not count against the environment's time."""
        if self.is_busy:
            raise Misuse("the session was called while another call ran; await its calls one at a time")
        if self.failure:
            raise self.failure
        self.is_busy = True
        self.stop_clock()
        try:
            yield
        except Exception as error:
            self.failure = error
            raise
        finally:
            self.is_busy = False
            self.start_clock()
