"""A session turns an environment's messages into tokens, and records the episode that results."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from reelrl.engines.base import Engine, SamplingParams
from reelrl.envs.base import BadRequest, ChatMessage, ChatRequest, ChatResult, ContextOverflow, Observation, Reply
from reelrl.errors import InputError, Unusable
from reelrl.event_loop import EventLoop
from reelrl.rewards.extraction import Response, prompt_opens_thinking
from reelrl.rollout.agent_context import AgentContexts, HistoryTooLong
from reelrl.rollout.agent_encoding import as_message, show_media
from reelrl.rollout.encoding import EncodedPrompt, Encoder
from reelrl.rollout.equality import are_equal
from reelrl.rollout.history import History, PastReply
from reelrl.rollout.responses import make_response
from reelrl.types import (
    Completion,
    Episode,
    Event,
    Medium,
    Message,
    Question,
    Reward,
    Skip,
    Span,
    StopReason,
    ToolCall,
    derive_seed,
    recovery_events,
)

PROMPT_END_TOKENS = 32  # enough to hold an opening think tag, a byte at a time


@dataclass(frozen=True)
class SessionContext:
    """A SessionContext holds what all sessions in one batch of rollouts share."""

    engine: Engine
    encoder: Encoder
    loop: EventLoop
    params: SamplingParams
    max_turns: int
    step: int | None = None  # None in validation


class GroupPrompts:
    """GroupPrompts encodes a question once for all the episodes of a group that open with it."""

    def __init__(self, shared: SessionContext) -> None:
        self._shared = shared
        self._tasks: list[tuple[Question, asyncio.Task[EncodedPrompt | Skip]]] = []
        self.for_agents = AgentContexts(shared.encoder)

    async def get(self, question: Question) -> EncodedPrompt | Skip:
        """Return the question's prompt. Only the first episode that asks for it starts the work."""
        if not (task := next((task for known, task in self._tasks if are_equal(known, question)), None)):
            self._tasks.append((question, task := asyncio.create_task(self._encode(question))))
        return await task

    async def _encode(self, question: Question) -> EncodedPrompt | Skip:
        shared = self._shared
        return await asyncio.wrap_future(shared.encoder.submit_prompt(question, shared.params.max_new_tokens))


class TokenSession:
    """A TokenSession implements `envs.base.Session`. The ids that it records are exactly those that were sampled."""

    def __init__(
        self, shared: SessionContext, prompts: GroupPrompts, question: Question, seed: int, sample: int = 0
    ) -> None:
        self._shared, self._prompts, self.seed, self.sample, self.step = shared, prompts, seed, sample, shared.step
        self._decode = shared.encoder.family.tokenizer.decode
        self.max_turns, self.parts = shared.max_turns, dict[str, float]()
        self.reset(question)

    def reset(self, question: Question) -> None:
        self._question, self._stop_reason = question, StopReason.END
        self.prompt: EncodedPrompt | None = None
        self._messages: list[ChatMessage] = []  # up to the last reply
        self._completions: list[Completion] = []
        self._calls: list[ToolCall] = []
        self._events: list[Event] = []
        self._history, self._no_reply = History(), "the engine gave no tokens"

    async def chat(self, messages: Sequence[ChatMessage]) -> Reply:
        match messages:
            case [_, *_] if not self._messages and all(isinstance(message, Message) for message in messages):
                context, seen = await self._open([message for message in messages if isinstance(message, Message)])
            case [*history, Observation() as observation] if history and history == self._messages:
                context, seen = await self._append_observation(observation)
            case _:
                raise InputError(f"{self._question.origin}: the environment {self._describe_misuse(messages)}")
        reply = self._last_reply(await self._generate(context, self._shared.params), context, seen)
        self._messages = [*messages, reply]
        return reply

    def _last_reply(self, completion: Completion, context: Span, seen: Sequence[Medium]) -> Reply:
        ids, is_truncated = list(completion.span.tokens), completion.stop_reason is not StopReason.END
        turn, text = len(self._completions) - 1, self._shared.encoder.family.decode_text(ids)
        is_thinking = prompt_opens_thinking(self._decode(list(context.tokens[-PROMPT_END_TOKENS:])))
        return Reply(text, self._decode(ids), turn, is_truncated, is_thinking, turn + 1 == self.max_turns, tuple(seen))

    async def complete(self, question: Question, request: ChatRequest) -> ChatResult:
        try:
            return await self._complete(question, show_media(question, request))
        except BadRequest as refusal:
            self._no_reply = f"the agent got no reply: {refusal}"
            if isinstance(refusal, HistoryTooLong):  # an agent may send the same request again and again
                self.record(StopReason.CONTEXT, *(event for event in refusal.events if event not in self._events))
            raise

    async def _complete(self, question: Question, request: ChatRequest) -> ChatResult:
        if len(self._completions) >= self.max_turns:
            self.record(StopReason.TURNS)
            # Harbor's agents retry every error for a minute, except one with these last words.
            message = f"the episode has used its {self.max_turns} turns, so it ends as at the maximum context length"
            raise BadRequest(message, code="max_turns_exceeded")
        params, match = self._shared.params, await asyncio.to_thread(self._history.match, request)
        wanted = min(params.max_new_tokens, request.max_tokens or params.max_new_tokens)
        params = replace(params, max_new_tokens=wanted, min_new_tokens=min(params.min_new_tokens, wanted))
        context = await self._prompts.for_agents.build(question, request, match, wanted)
        try:
            completion = await self._generate(context.span, replace(params, stop_text=None), request.stop)
        except ContextOverflow:
            raise HistoryTooLong(self._shared.encoder.guard.overflow(context.span.end, 0, wanted)) from None
        # Nothing is awaited from here on, so a turn is recorded whole or not at all.
        reply = self._last_reply(completion, context.span, context.seen)
        end = min((reply.text.index(stop) for stop in request.stop if stop in reply.text), default=len(reply.text))
        # An agent may put back the stop text that it was not sent.
        texts = [reply.text[:end], *(reply.text[:end] + s for s in request.stop if reply.text.startswith(s, end))]
        answer, *others = (as_message(text, reply, request, self.seed) for text in texts)
        self._history.add(match, PastReply(completion.span, answer, reply, context.earlier), [answer, *others])
        self._messages, self.prompt = [*context.earlier, reply], self.prompt or context.prompt
        self.record(*(event for event in context.events if not (self.prompt and event in self.prompt.events)))
        self.record(*(ToolCall(reply.turn, call.name, call.arguments) for call in answer.calls))
        return ChatResult(answer, reply.is_truncated, completion, lambda token: self._decode([token]))

    def _describe_misuse(self, messages: Sequence[ChatMessage]) -> str:
        """Say why `chat` can't take these messages, and what to pass."""
        if not self._messages:
            return "opened the conversation without a prompt; pass the question's messages, and nothing else"
        remedy = "pass the conversation so far unchanged, with its last reply, and add one observation"
        for index, earlier in enumerate(self._messages):
            if index >= len(messages) or messages[index] != earlier:
                return f"changed or dropped message {index}, which the model has already read or written; {remedy}"
        added = ", ".join(type(message).__name__ for message in messages[len(self._messages) :])
        return f"added {added or 'nothing'} after the last reply; {remedy}"

    async def _open(self, messages: list[Message]) -> tuple[Span, Sequence[Medium]]:
        """Return the prompt's span, and its images at the size that the model gets."""
        prompt = await self._prompts.get(replace(self._question, messages=tuple(messages)))
        if isinstance(prompt, Skip):
            raise Unusable(prompt.reason)
        self.prompt = prompt
        return prompt.span, prompt.images

    async def encode_prompt(self) -> None:
        if not self.prompt and not isinstance(prompt := await self._prompts.get(self._question), Skip):
            self.prompt = prompt

    async def _append_observation(self, observation: Observation) -> tuple[Span, Sequence[Medium]]:
        """Return the observation's span, which follows the last reply, and its media at the size that fitted."""
        shared, reply = self._shared, self._completions[-1].span
        fitted = await shared.loop.compute(
            partial(shared.encoder.encode_observation, self._question, observation, reply, shared.params.max_new_tokens)
        )
        self.record(*recovery_events(observation.media), *fitted.events)
        if fitted.span is None:
            self.record(StopReason.CONTEXT)
            raise ContextOverflow
        return fitted.span, fitted.media

    async def _generate(self, context: Span, params: SamplingParams, stops: Sequence[str] = ()) -> Completion:
        """Sample a reply. This is the only way to the engine, so no request asks for more than the context leaves."""
        turn = len(self._completions)
        budget = self._shared.encoder.guard.budget(context.end, params.max_new_tokens)
        seed = derive_seed(self.seed, turn) if turn else self.seed
        asked = replace(params, max_new_tokens=budget, stop_text=stops[0] if stops else params.stop_text)
        completion = self._end_at(stops, await self._shared.engine.generate(context, asked, seed))
        self.record(completion.stop_reason)
        if budget < params.max_new_tokens:
            self.record(Event("lowered", f"{budget} new tokens after {context.end}"))
            if completion.stop_reason is StopReason.LENGTH:
                self.record(StopReason.CONTEXT)
        if not completion.span.tokens:  # a server may cut a reply to nothing
            if turn:  # an episode has to end in the model's own tokens
                self.record(Event("left_out", "the engine gave no reply to it"), StopReason.CONTEXT)
            raise ContextOverflow
        self._completions.append(completion)
        return completion

    def _end_at(self, stops: Sequence[str], completion: Completion) -> Completion:
        """End a reply with the token that completes its first stop text, since an engine watches for only one."""
        tokens, decode = completion.span.tokens, self._shared.encoder.family.decode_text

        def has_stopped(length: int) -> bool:
            return any(map(decode(tokens[:length]).__contains__, stops))

        if not stops or not has_stopped(len(tokens)):
            return completion
        length = bisect_left(range(len(tokens)), True, key=has_stopped)
        span = Span(completion.span.parent, tokens[:length])
        return replace(completion, span=span, logprobs=completion.logprobs[:length], stop_reason=StopReason.END)

    def record(self, *items: ToolCall | Event | StopReason) -> None:
        for item in items:
            if isinstance(item, ToolCall):
                self._calls.append(item)
            elif isinstance(item, Event):
                self._events.append(item)
            else:
                self._stop_reason = item

    def transcript(self) -> str:
        spans = self._completions[-1].span.path[1:] if self._completions else []
        return self._shared.encoder.family.decode_text([token for span in spans for token in span.tokens])

    @contextmanager
    def not_generating(self) -> Iterator[None]:
        self._shared.engine.count_episodes(-1)
        try:
            yield
        finally:
            self._shared.engine.count_episodes(+1)

    def episode_so_far(self) -> Episode:
        completions, calls, events = tuple(self._completions), tuple(self._calls), tuple(self._events)
        return Episode(completions, Reward(), self._stop_reason, self.transcript(), calls, events)

    def response(self) -> Response:
        return make_response(self.episode_so_far(), self._messages, self.prompt, self._shared.encoder)

    def episode(self, reward: Reward) -> Episode:
        """Return the finished episode, and release the decoded frames of its observations."""
        self._messages, self._history = [], History()
        if not self._completions and not reward.error:
            reward = Reward(error=self._no_reply)
        return replace(self.episode_so_far(), reward=replace(reward, parts=reward.parts | self.parts))
