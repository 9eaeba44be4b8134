"""An environment is an async function of a question and an EnvSession. The built-in one is `dataset_env`."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from PIL.Image import Image

from reelrl.config import Settings
from reelrl.envs import base
from reelrl.envs.base import ChatMessage, ContextOverflow, Observation, Reply
from reelrl.envs.tools import Toolbox, ToolContext
from reelrl.media.colour import to_rgb
from reelrl.media.geometry import Size
from reelrl.media.load import image_medium
from reelrl.rewards import Scorer
from reelrl.types import Episode, Medium, Message, Question, Reward, StopReason, derive_seed
from reelrl.user_code import as_number

if TYPE_CHECKING:
    from reelrl.envs.proxy import ChatProxy

log = logging.getLogger(__name__)


async def dataset_env(question: Question, session: "EnvSession") -> None:
    """Ask the question, and run the model's tool calls until it makes none. The configured reward scores it."""
    reply: Reply | None = await session.start(question)
    while reply and (results := await session.call_tools()):
        reply = await session.respond(*results)


class Misuse(Exception):
    """An environment called its session in the wrong order, or with a wrong value."""


@dataclass(frozen=True)
class Services:
    """Services holds what the sessions of a run share."""

    settings: Settings
    toolbox: Toolbox
    scorer: Scorer
    view_size: Callable[[Medium], Size]
    tool_threads: Executor
    proxy: Callable[[], "ChatProxy"]  # opens its port when it is first called
    warn_once: Callable[[str], None] = field(default_factory=lambda: cache(log.warning))


class EnvSession:
    """An EnvSession is an environment's side of one episode. Await its calls one at a time."""

    sample: int
    """The episode's number in its group, from 0."""
    step: int | None
    """The training step, from 1, or None in validation."""
    seed: int
    """A 32-bit seed that depends only on the run's seed, the step, the question's id and the sample's number."""
    group_seed: int
    """A seed like that, which all samples of the question share."""

    def __init__(
        self,
        question: Question,
        tokens: base.Session,
        services: Services,
        guard: Callable[[], Iterator[None]],
        scores: list[Reward],
    ) -> None:
        self.sample, self.step = tokens.sample, tokens.step
        self.seed = derive_seed(tokens.seed, "env") % 2**32
        self.group_seed = derive_seed(services.settings.train.seed, tokens.step or "val", question.id, "env") % 2**32
        self._tokens, self._services, self._guard = tokens, services, contextmanager(guard)
        self._messages: list[ChatMessage] = []  # up to the last reply
        self._tool_context: ToolContext | None = None
        self._row, self._has_agent, self._is_over = question, False, False
        self._scores = scores  # gets each result of `score`

    @property
    def is_validation(self) -> bool:
        """Return whether this episode belongs to a validation, or to `reelrl eval`."""
        return self.step is None

    @property
    def question(self) -> Question | None:
        """Return the question that the episode has started with, or None before it has."""
        return self._tool_context.question if self._tool_context else None

    @property
    def episode(self) -> Episode:
        """Return the episode so far, without a reward."""
        return self._tokens.episode_so_far()

    async def start(self, question: Question) -> Reply:
        """Show the model the question, which may be a changed copy of the row's, and return its first reply."""
        if self._tool_context:
            raise Misuse("an episode starts only once; go on with session.respond")
        if not isinstance(question, Question) or not question.messages:
            raise Misuse(f"session.start takes the question, or a changed copy of it, and got {question!r:.60}")
        for message in question.messages:
            if not _is_message(message, len(question.media)):
                raise Misuse(
                    f"the question has {message!r:.60} among its messages; write each as "
                    "reelrl.Message(role, parts), where parts is a tuple of texts and indices into question.media"
                )
        with self._guard():
            self._tokens.reset(question)
            reply = await self._tokens.chat(question.messages)
        self._messages = [*question.messages, reply]
        self._tool_context = ToolContext(question, reply.seen, self._services.view_size)
        return reply

    @asynccontextmanager
    async def openai_url(self, question: Question | None = None) -> AsyncIterator[str]:
        """Yield a base URL for OpenAI's clients. Each reply that an agent gets there is a turn of this episode.

        The model sees the media of the row's question, or of this changed copy, with the agent's first user message.
        """
        if self._messages:
            raise Misuse("session.openai_url takes the place of session.start; use one of them")
        if not isinstance(question := self._row if question is None else question, Question):
            raise Misuse(f"session.openai_url takes a changed copy of the question, and got {question!r:.60}")
        self._tool_context, self._has_agent = ToolContext(question, (), self._services.view_size), True
        async with self._services.proxy().episode(question, self._tokens, self._guard) as url:
            yield url

    async def respond(self, *parts: str | Image | Medium) -> Reply | None:
        """Answer the last reply with text and images, and return the next one.

        Return None if the model has used its turns or its context. The episode's stop reason then says which.
        """
        context, last = self._started("respond")
        if not parts:
            raise Misuse("session.respond got nothing to say; give it text or images")
        observation = Observation(tuple(map(self._as_part, parts)))
        if self._services.settings.rollout.max_turns == 1:
            self._services.warn_once("env.function responds, and rollout.max_turns=1 allows no second reply; raise it")
        if last.is_last_turn:
            self._tokens.record(StopReason.TURNS)
        if last.is_last_turn or self._is_over:
            return None
        with self._guard():
            try:
                reply = await self._tokens.chat([*self._messages, observation])
            except ContextOverflow:
                self._is_over = True
                return None
        self._messages += [observation, reply]
        context.add_returned(reply.seen)
        return reply

    async def call_tools(self) -> tuple[str | Medium, ...]:
        """Run the last reply's calls of the tools in `tools.use`, and return their results, to pass to `respond`.

        Return nothing if the reply made no call or was cut, or if no turn is left in which to read the results.
        """
        (context, reply), toolbox = self._started("call_tools"), self._services.toolbox
        may_call = toolbox.for_question(context.question) and not reply.is_truncated and not self._is_over
        if not may_call or not (calls := toolbox.format.find(reply.raw_text)):
            return ()
        if reply.is_last_turn:
            self._tokens.record(StopReason.TURNS)
            return ()
        with self._guard():
            result = await asyncio.wrap_future(
                self._services.tool_threads.submit(toolbox.run, context, calls, reply.turn)
            )
        self._tokens.record(*result.calls, *result.events)
        return result.observation.parts

    async def score(self) -> Reward:
        """Score the episode so far with the configured reward. A failure is a Reward with an `error`.

        A reward that takes a batch gets this episode alone, and one that takes the group is refused. To score the
        group together, return None.
        """
        if self._has_agent and self._tool_context:
            context, may_reply = self._tool_context, True
        else:
            context, reply = self._started("score")
            may_reply = not (reply.is_last_turn or self._is_over)
        scorer = self._services.scorer
        alone = "session.score(), or a changed `answer` or `extra`, scores an episode alone"
        remedy = "to score the group together, return None, and mark episodes with session.add_parts"
        if scorer.compares_samples:
            raise Misuse(f"{alone}, and the reward takes `group`; {remedy}")
        if scorer.needs_group:
            self._services.warn_once(f"env.function: {alone}, so the reward gets batches of one; {remedy}")
        # While the model may still reply, the engine has to wait for this episode, or the run would not repeat.
        with self._guard(), nullcontext() if may_reply else self._tokens.not_generating():
            (reward,) = await scorer.score_group(context.question, [self._tokens.response()])
        self._scores.append(reward)
        return reward

    def add_parts(self, **parts: float) -> None:
        """Add numbers to the `parts` of the episode's reward, for the metrics and the advantage. Its value stays."""
        for name, value in parts.items():
            if (number := as_number(value)) is None or not math.isfinite(number):
                raise Misuse(f"session.add_parts takes finite numbers, and got {name}={value!r:.60}")
            self._tokens.parts[name] = number

    def _started(self, call: str) -> tuple[ToolContext, Reply]:
        """Return the conversation's media and its last reply."""
        if self._has_agent:
            raise Misuse(f"session.{call} can't be used with session.openai_url, where the agent holds the history")
        if not self._tool_context or not isinstance(reply := self._messages[-1], Reply):
            raise Misuse(f"session.{call} needs a reply; first await session.start(question)")
        return self._tool_context, reply

    def _as_part(self, part: object) -> str | Medium:
        if isinstance(part, str | Medium):
            return part
        if not isinstance(part, Image) or not (part.width and part.height):
            raise Misuse(f"session.respond takes text and PIL images with pixels, and got {part!r:.60}")
        limits = self._services.settings.data.image
        return image_medium(to_rgb(part).copy(), limits.min_pixels, limits.max_pixels)  # a game may draw on it again


def _is_message(message: object, media: int) -> bool:
    if not isinstance(message, Message) or not isinstance(message.parts, tuple | list):
        return False
    return all(isinstance(part, str) or (isinstance(part, int) and 0 <= part < media) for part in message.parts)
