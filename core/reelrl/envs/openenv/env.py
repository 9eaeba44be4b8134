"""Run episodes against an OpenEnv server, which gives the prompts, the observations and the rewards."""

import asyncio
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from reelrl.envs.base import ChatMessage, ContextOverflow, Observation, Reply, Session
from reelrl.envs.openenv.connection import (
    RETRY_S,
    Connection,
    ConnectionLost,
    EpisodeFailed,
    InvalidAction,
    OpenEnvServer,
    ServerFull,
    Unreachable,
)
from reelrl.envs.tools.tool import ToolError
from reelrl.errors import Unusable
from reelrl.media import load_media
from reelrl.types import Event, Question, Reward, StopReason, ToolCall

log = logging.getLogger(__name__)


@dataclass
class _Returns:
    """_Returns collects what an episode's steps have earned."""

    rewards: list[float] = field(default_factory=list)
    accuracy: float | None = None

    def add(self, result: Any) -> None:
        """Take the reward and the accuracy from OpenEnv's StepResult."""
        if (reward := result.reward) is not None:
            if not isinstance(reward, int | float) or not math.isfinite(reward):
                raise EpisodeFailed(f"the step's reward was {reward!r:.60}")
            self.rewards.append(reward)
        if isinstance(result.metadata, dict) and isinstance(accuracy := result.metadata.get("accuracy"), int | float):
            self.accuracy = float(accuracy)


class OpenEnv:
    """OpenEnv gives each episode a connection of its own, and replays the episode from its start if that is lost."""

    def __init__(self, server: OpenEnvServer, escape: Callable[[str], str], ranks: int) -> None:
        """Share `env.workers` among the ranks. `escape` breaks up special tokens in the server's text."""
        self._server, self._settings, self._escape, self._ranks = server, server.settings.env, escape, ranks
        self.max_concurrency: int | None = max(1, self._settings.workers // ranks)
        self._connections, self._has_warned = 0, False

    async def run(self, question: Question, session: Session) -> Reward:
        replays: list[Event] = []
        try:
            while True:
                try:
                    async with self._connect(question, session) as (connection, observed):
                        session.reset(observed)
                        return await self._run_turns(connection, observed, session)
                except EpisodeFailed as error:
                    if not isinstance(error, ConnectionLost) or len(replays) == self._settings.replays:
                        session.record(error.stop_reason)
                        return Reward(error=str(error))
                    replays.append(Event("replayed", str(error)))
                    session.reset(question)
        finally:
            session.record(*replays)

    @asynccontextmanager
    async def _connect(self, question: Question, session: Session) -> AsyncIterator[tuple[Connection, Question]]:
        """Open a connection and reset it, with retries. `env.wait_s` counts only while this rank has no session."""
        since = time.monotonic()
        with ExitStack() as waiting:
            for attempt in count():
                async with aclosing(Connection(self._server, question)) as connection:
                    try:
                        observed = await connection.reset(self._escape)
                    except Unreachable as error:
                        since = time.monotonic() if self._connections else since
                        self._check_wait(error, time.monotonic() - since)
                    else:
                        waiting.close()
                        self._connections += 1
                        try:
                            yield connection, observed
                            return
                        finally:
                            self._connections -= 1
                if not attempt:  # the episodes that hold the sessions need the engine in order to end
                    waiting.enter_context(session.not_generating())
                await asyncio.sleep(RETRY_S)

    def _check_wait(self, error: Unreachable, waited: float) -> None:
        """Warn the first time that the server gives no session, and stop the run once `env.wait_s` is over."""
        is_full = isinstance(error, ServerFull)
        if not self._has_warned:
            self._has_warned = True
            remedy = "episodes wait their turn" if is_full else "waiting for it"
            log.warning(f"{self._server.url} gave no session, so {remedy}: {error}")
        # A full server may be serving each of the other ranks in turn.
        if waited > self._settings.wait_s * (self._ranks if is_full else 1):
            raise self._server.unavailable(str(error))

    async def _run_turns(self, connection: Connection, question: Question, session: Session) -> Reward:
        """Alternate replies and steps until the episode ends, and return its reward."""
        returns = _Returns()
        messages: list[ChatMessage] = list(question.messages)
        with suppress(ContextOverflow):
            while True:
                reply = await session.chat(messages)
                if not (observation := await self._step(connection, reply, session, returns)):
                    break
                messages += [reply, observation]
        value = float(sum(returns.rewards if self._settings.reward == "sum" else returns.rewards[-1:]))
        return Reward(value, value if returns.accuracy is None else returns.accuracy)

    async def _step(
        self, connection: Connection, reply: Reply, session: Session, returns: _Returns
    ) -> Observation | None:
        """Send the reply as an action, and return the next observation, or None if the episode is over."""
        call = ToolCall(reply.turn, "step", None)
        try:
            action = self._server.fields.make_action(reply.text)
            call = replace(call, arguments=json.dumps(action))
            returns.add(result := await connection.step(action))
            if result.done:
                session.record(call, *([] if reply.is_truncated else [StopReason.END]))
                return None
            observation = None if reply.is_last_turn else await self._decode_observation(connection, result.observation)
        except (ToolError, InvalidAction) as error:
            returns.rewards.append(self._settings.invalid_reward)
            call = replace(call, error=str(error) if isinstance(error, ToolError) else "the action is not valid")
            observation = None if reply.is_last_turn else Observation((f"Error: {call.error}",))
        except EpisodeFailed as error:
            session.record(replace(call, error=str(error)))
            raise
        session.record(call, *([] if observation else [StopReason.TURNS]))
        return observation

    async def _decode_observation(self, connection: Connection, observation: dict[str, Any]) -> Observation:
        """Decode a step's observation."""
        question = await connection.as_question(observation, str)
        try:
            media = await asyncio.to_thread(load_media, question, self._server.settings.data)
        except Unusable as error:
            raise EpisodeFailed(str(error).removeprefix(f"{question.origin}: ").partition("; ")[0]) from error
        return Observation(tuple(part if isinstance(part, str) else media[part] for part in question.messages[0].parts))
