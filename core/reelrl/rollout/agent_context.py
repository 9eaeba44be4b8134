"""Build the context of an agent's request, from its new messages and the sampled tokens of the earlier replies."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reelrl.envs.base import BadRequest, ChatMessage, ChatRequest, Observation
from reelrl.rollout.encoding import EncodedPrompt, Encoder
from reelrl.rollout.equality import are_equal
from reelrl.rollout.guard import Fitted
from reelrl.rollout.history import HistoryMatch
from reelrl.types import Event, Medium, Question, Span


class HistoryTooLong(BadRequest):
    """An agent's messages leave no room for a reply. It may send a shorter history."""

    def __init__(self, message: str, events: Sequence[Event] = ()) -> None:
        super().__init__(message, "messages", "context_length_exceeded")
        self.events = events


@dataclass(frozen=True)
class AgentContext:
    """An AgentContext is a request in tokens, with what is to be recorded of it once it has a reply."""

    span: Span
    seen: Sequence[Medium]  # the media after the last reply, if a reward looks at them
    earlier: tuple[ChatMessage, ...]  # the replies and observations after the prompt
    prompt: EncodedPrompt | None  # unless the request continues from an earlier reply
    events: list[Event]


class AgentContexts:
    """AgentContexts encodes the requests of a group's agents. Those with equal prompts share one."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._prompts: list[tuple[tuple[Question, int], asyncio.Task[Fitted]]] = []

    async def build(self, row: Question, request: ChatRequest, match: HistoryMatch, reply_tokens: int) -> AgentContext:
        """Return a context with room for a reply of up to `reply_tokens`, or raise BadRequest."""
        prompt, events = None, list[Event]()
        reply, earlier = (match.start.span, [*match.start.earlier, match.start.reply]) if match.start else (None, [])
        for messages, past in match.steps:
            asked = self._encoder.agent.select(row, request, messages)
            if reply:
                fitted = await asyncio.to_thread(self._encode, row, asked, reply, reply_tokens)
                earlier.append(Observation(("\n".join(message.text for message in messages),)))
            else:
                fitted = await self._shared_prompt(row, asked, reply_tokens)
            if not (span := fitted.span):
                message = self._encoder.guard.overflow(reply.end if reply else 0, fitted.full_length, reply_tokens)
                raise HistoryTooLong(message, fitted.events)
            if not reply:
                prompt = EncodedPrompt(asked, span, (), tuple(fitted.events), tuple(fitted.media), from_agent=True)
            events += fitted.events
            if past:
                reply = Span(span, past.span.tokens)
                earlier.append(replace(past.reply, seen=tuple(fitted.media)))
        assert span
        return AgentContext(span, fitted.media, tuple(earlier), prompt, events)

    async def _shared_prompt(self, row: Question, asked: Question, reply_tokens: int) -> Fitted:
        key = asked, reply_tokens
        if not (task := next((task for known, task in self._prompts if are_equal(known, key)), None)):
            task = asyncio.create_task(asyncio.to_thread(self._encode, row, asked, None, reply_tokens))
            self._prompts.append((key, task))
        return await asyncio.shield(task)  # one agent may hang up while others wait

    def _encode(self, row: Question, asked: Question, reply: Span | None, reply_tokens: int) -> Fitted:
        """Encode messages, and keep their decoded frames only if a reward looks at them."""
        encoder = self._encoder
        fitted = encoder.agent.encode(row, asked, reply, reply_tokens)
        return replace(fitted, media=list(map(encoder.family.as_seen, fitted.media)) if encoder.keeps_media else [])
