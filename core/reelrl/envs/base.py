"""An Env runs one episode by chatting with the model through a Session."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from reelrl.rewards import Response, Scorer
from reelrl.types import Completion, Episode, Event, MediaRef, Medium, Message, Question, Reward, StopReason, ToolCall


class ContextOverflow(Exception):
    """The context has no room for another turn. The episode ends on its last reply, and still gets a reward."""


@dataclass(frozen=True)
class Reply:
    """A Reply is one of the model's turns, as text. The session keeps the tokens that were sampled for it."""

    text: str
    raw_text: str  # with its special tokens
    turn: int  # from 0
    is_truncated: bool
    starts_in_thinking: bool  # whether the chat template opened a think block for it
    is_last_turn: bool  # under `rollout.max_turns`
    seen: tuple[Medium, ...]  # the media that were new before this turn, at the size at which the model got them


@dataclass(frozen=True)
class Observation:
    """An Observation is the environment's answer to a reply, which the model reads as a user message."""

    parts: tuple[str | Medium, ...]

    @property
    def media(self) -> list[Medium]:
        return [part for part in self.parts if isinstance(part, Medium)]


ChatMessage = Message | Reply | Observation


class BadRequest(Exception):
    """An agent's request can't be answered. The agent gets OpenAI's error 400, and may go on with another request."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


@dataclass(frozen=True)
class ChatRequest:
    """A ChatRequest is an agent's whole conversation, as text. Its last message is not the assistant's."""

    messages: tuple[Message, ...]
    media: tuple[MediaRef, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()  # in OpenAI's format
    may_call: bool = True  # if not, a call stays in the reply's text
    thinking: bool | None = None  # the chat template's `enable_thinking`
    max_tokens: int | None = None  # can only lower the session's limit
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class ChatResult:
    """A ChatResult is the reply to a ChatRequest, as the message that the agent gets and as it was sampled."""

    message: Message
    is_truncated: bool
    completion: Completion
    decode: Callable[[int], str]  # gives a token's text


class Session(Protocol):
    """A Session is one episode's conversation with the model. It encodes, guards the context, and records."""

    sample: int  # the episode's number in its group, from 0
    step: int | None  # None in validation
    seed: int  # keyed by the run's seed, the step, the question's id and the sample
    max_turns: int  # `rollout.max_turns`, or `eval.max_turns` in validation
    parts: dict[str, float]  # are added to those of the episode's reward

    async def chat(self, messages: Sequence[ChatMessage]) -> Reply:
        """Return the model's next reply, or raise ContextOverflow.

        The first call takes the question's messages. Each later one takes the conversation so far, with the last
        reply and one observation added. Earlier replies keep their sampled tokens, and are never encoded again. Any
        other list of messages is an InputError.
        """

    async def complete(self, question: Question, request: ChatRequest) -> ChatResult:
        """Return the reply to an agent's request, which is shown with the question's media, or raise BadRequest.

        The history may differ from the last call's in any way. Earlier replies in it keep their sampled tokens, and a
        change starts a branch of the episode. Await one call at a time. One that is cancelled records nothing.
        """

    async def encode_prompt(self) -> None:
        """Encode the row's prompt for an episode that failed before its first reply, so that its group is recorded."""

    def record(self, *items: ToolCall | Event | StopReason) -> None:
        """Add tool calls and events to the episode. A stop reason takes the place of the last reply's."""

    def reset(self, question: Question) -> None:
        """Start the episode again, on this question, whose prompt the environment has given."""

    def transcript(self) -> str:
        """Return all that follows the prompt, observations included."""

    def episode_so_far(self) -> Episode:
        """Return the episode up to its last reply, without a reward."""

    def response(self) -> Response:
        """Return the episode so far, as a reward reads it."""

    def not_generating(self) -> AbstractContextManager[None]:
        """Let the engine start batches without this episode for as long as the block runs.

        If the episode chats again afterwards, the batch that it joins depends on timing, so the run may not repeat.
        """


class Env(Protocol):
    """An Env runs one episode and returns its reward. Many episodes run concurrently, so it must not block."""

    max_concurrency: int | None  # of episodes on one rank

    async def run(self, question: Question, session: Session) -> Reward | Scorer:
        """Run the episode, and return its reward, or the Scorer that is to score it together with its group.

        A failure of the environment is a Reward with an error, and never a low score.
        """
