"""The environment for rows of a data set runs the model's tool calls, and leaves the reward to the Scorer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from reelrl.envs.base import ChatMessage, ContextOverflow, Session
from reelrl.envs.tools import Toolbox, ToolContext
from reelrl.media.geometry import Size
from reelrl.rewards import Scorer
from reelrl.types import Medium, Question, StopReason

# Each episode that is in a call holds a thread, also while it waits for one of `tools.workers`. With a small pool,
# those episodes would keep the built-in tools from running. Threads start only as calls overlap.
TOOL_THREADS = 4096


class DatasetEnv:
    """In a DatasetEnv, an episode goes on for as long as the model calls tools."""

    max_concurrency: int | None = None

    def __init__(self, stack: ExitStack, toolbox: Toolbox, scorer: Scorer, view_size: Callable[[Medium], Size]) -> None:
        self._toolbox, self._scorer, self._view_size = toolbox, scorer, view_size
        self._threads = ThreadPoolExecutor(TOOL_THREADS)
        stack.callback(self._threads.shutdown, wait=False, cancel_futures=True)

    async def run(self, question: Question, session: Session) -> Scorer:
        toolbox = self._toolbox
        messages: list[ChatMessage] = list(question.messages)
        with suppress(ContextOverflow):
            reply = await session.chat(messages)
            context = ToolContext(question, reply.seen, self._view_size)
            while toolbox.for_question(question) and not reply.is_truncated:
                if not (calls := toolbox.format.find(reply.raw_text)):
                    break
                if reply.is_last_turn:
                    session.record(StopReason.TURNS)
                    break
                result = await asyncio.wrap_future(self._threads.submit(toolbox.run, context, calls, reply.turn))
                session.record(*result.calls, *result.events)
                messages += [reply, result.observation]
                reply = await session.chat(messages)
                context.add_returned(reply.seen)
        return self._scorer
