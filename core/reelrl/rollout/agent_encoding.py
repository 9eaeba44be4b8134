"""Encode the messages that an agent sends, and write the model's reply as the message that it gets back."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, count

from reelrl.config import Settings
from reelrl.config.schema import ToolSettings
from reelrl.data.turn_fields import split_thinking
from reelrl.envs.base import BadRequest, ChatRequest, Reply
from reelrl.envs.tools import Toolbox
from reelrl.envs.tools.formats import split_calls
from reelrl.errors import InputError
from reelrl.media import load_media
from reelrl.media.recovery import Recovery
from reelrl.models.families import Family
from reelrl.rollout.guard import ContextGuard, Fitted
from reelrl.rollout.loading import MediaLoader
from reelrl.types import FunctionCall, MediaRef, Medium, Message, Question, Span, derive_seed, recovery_events

ORIGIN = "the request"
_ROW_REMEDY = re.compile(r"; (correct|replace the file|add frames) or remove the row")


class AgentEncoder:
    """The AgentEncoder shows the model the agent's own tools and none of the run's, and never truncates a prompt."""

    def __init__(self, family: Family, guard: ContextGuard, loader: MediaLoader, settings: Settings) -> None:
        self._family, self._guard, self._loader, self._settings = family, guard, loader, settings
        without_tools = settings.model_copy(update={"tools": ToolSettings()})
        self._toolbox = Toolbox((), family.template.source(with_tools=True), without_tools)

    def select(self, question: Question, request: ChatRequest, messages: Sequence[Message]) -> Question:
        """Return some of a request's messages as a question with only their media, and no special token in its text."""
        escape, numbers = self._family.escape_special_tokens, count()

        def escaped(message: Message) -> Message:
            parts = tuple(escape(part) if isinstance(part, str) else next(numbers) for part in message.parts)
            calls = tuple(FunctionCall(*map(escape, (c.name, c.arguments, c.id))) for c in message.calls)
            name, call_id = escape(message.name), escape(message.call_id)
            return Message(message.role, parts, escape(message.reasoning), calls, name=name, call_id=call_id)

        return replace(
            question,
            messages=tuple(map(escaped, messages)),
            media=tuple(request.media[part] for m in messages for part in m.parts if isinstance(part, int)),
            tools=tuple(json.loads(escape(json.dumps(request.tools, ensure_ascii=False)))),
            thinking=question.thinking if request.thinking is None else request.thinking,
            reply=None,
        )

    def encode(self, row: Question, asked: Question, reply: Span | None, reply_tokens: int) -> Fitted:
        """Encode what `select` gave as a prompt, or as the observation after `reply`, with its media shrunk to fit.

        What is wrong with the agent's messages is a BadRequest. What is wrong with the row's media is the run's error.
        """
        media, asked = self._load(row, asked.media), replace(asked, origin=ORIGIN)
        try:
            if reply:
                encode = partial(self._family.encode_observation, asked, self._writable(asked), reply=reply)
            else:
                encode = partial(self._family.encode, self._as_prompt(asked))
            with self._loader.encoding:
                fitted = self._guard.fit_observation(encode, media, reply.end if reply else 0, reply_tokens)
        except InputError as error:
            raise _refusal(error) from error
        return replace(fitted, events=[*recovery_events(media), *fitted.events])

    def _load(self, row: Question, refs: Sequence[MediaRef]) -> list[Medium]:
        """Decode the media in order. Only the row's get the fallback decoders."""
        data, is_rows = self._settings.data, [ref in row.media for ref in refs]
        rows = load_media(replace(row, media=tuple(compress(refs, is_rows))), data, Recovery.of_run(self._settings))
        sent = tuple(ref for ref, from_row in zip(refs, is_rows, strict=True) if not from_row)
        try:
            agents = load_media(Question("", "", (), sent, None, origin=ORIGIN), data)
        except InputError as error:
            raise _refusal(error) from error
        return [(rows if from_row else agents).pop(0) for from_row in is_rows]

    def _writable(self, asked: Question) -> tuple[Message, ...]:
        """Return the messages in a form that the template can write. The toolbox rewrites results only after a call."""
        call = Message("assistant", (), calls=(FunctionCall("tool", "{}"),))
        return self._toolbox.offer(replace(asked, messages=(call, *asked.messages), tools=())).messages[1:]

    def _as_prompt(self, asked: Question) -> Question:
        """Describe all of the agent's tools. The toolbox would leave out those that the prompt's text mentions."""
        messages = self._writable(asked)
        system = messages[0].parts if messages[0].role == "system" else ()
        described = self._toolbox.offer(replace(asked, messages=(Message("user", ()),)))
        if described.messages[0].role == "system":  # the template has no place for tools
            parts = (*system, "\n\n" * bool(system) + described.messages[0].text)
            messages = Message("system", parts), *messages[messages[0].role == "system" :]
        return replace(described, messages=messages)


def _refusal(error: InputError) -> BadRequest:
    return BadRequest(_ROW_REMEDY.sub("", str(error)), "messages")


def show_media(question: Question, request: ChatRequest) -> ChatRequest:
    """Put the question's images and videos at the start of the request's first user message."""
    messages = list(request.messages)
    first = next((index for index, message in enumerate(messages) if message.role == "user"), None)
    if first is None or not question.media:
        return request
    media = (*request.media, *question.media)
    messages[first] = replace(messages[first], parts=(*range(len(request.media), len(media)), *messages[first].parts))
    return replace(request, messages=tuple(messages), media=media)


def as_message(text: str, reply: Reply, request: ChatRequest, seed: int) -> Message:
    """Split a reply's text into its reasoning, its words and its tool calls, whose ids follow from the seed."""
    reasoning = None
    if reply.starts_in_thinking or text.lstrip().startswith("<think>") or "</think>" in text:
        reasoning, text = split_thinking(text if "</think>" in text else f"{text}</think>")
    calls: list[FunctionCall] = []
    if request.tools and request.may_call and not reply.is_truncated:
        text, calls = split_calls(text, request.tools)
    named = (replace(call, id=f"call_{derive_seed(seed, reply.turn, i):016x}") for i, call in enumerate(calls))
    return Message("assistant", (text,) if text else (), reasoning or "", tuple(named))
