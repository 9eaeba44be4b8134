"""Recognise the model's earlier replies in the history that an agent sends back as text."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from reelrl.data.turn_fields import split_thinking
from reelrl.envs.base import ChatMessage, ChatRequest, Reply
from reelrl.types import MediaRef, Message, Span


@dataclass(frozen=True)
class PastReply:
    """A PastReply is a reply that an agent has been given."""

    span: Span
    message: Message  # as the agent got it
    reply: Reply
    earlier: tuple[ChatMessage, ...]  # the replies and observations between the prompt and it, for the reward


@dataclass(frozen=True)
class HistoryMatch:
    """A HistoryMatch splits a request: after `start` come each step's messages, and then its earlier reply."""

    start: PastReply | None  # ends the longest part of the history that is unchanged; None for a new prompt
    steps: list[tuple[tuple[Message, ...], PastReply | None]]  # the last has no reply yet
    digest: bytes  # of the whole request


class History:
    """The History of an episode holds its replies, by their text alone and by all that came before them."""

    def __init__(self) -> None:
        self._by_text: dict[bytes, list[PastReply]] = {}
        self._by_prefix: dict[bytes, list[PastReply]] = {}

    def match(self, request: ChatRequest) -> HistoryMatch:
        """Split a request's messages at the replies that were sampled. Any other assistant message stays text."""
        messages, keys = request.messages, [_key(message, request.media) for message in request.messages]
        _, *prefixes = accumulate(keys, _chain, initial=_digest([request.tools, request.thinking]))
        known = (index for index in reversed(range(len(messages))) if prefixes[index] in self._by_prefix)
        last = next(known, -1)
        start = _closest(self._by_prefix[prefixes[last]], messages[last]) if last >= 0 else None
        steps: list[tuple[tuple[Message, ...], PastReply | None]] = []
        first = last + 1
        for index in range(first, len(messages)):
            # A reply follows a generation prompt, which a template writes only after another role's message.
            if keys[index] in self._by_text and index > first and messages[index - 1].role != "assistant":
                steps.append((messages[first:index], _closest(self._by_text[keys[index]], messages[index])))
                first = index + 1
        return HistoryMatch(start, [*steps, (messages[first:], None)], prefixes[-1])

    def add(self, match: HistoryMatch, past: PastReply, forms: Sequence[Message]) -> None:
        """Remember the reply to a request, under each of the forms in which the agent may send it back."""
        for key in {_key(form, ()) for form in forms}:
            self._by_text.setdefault(key, []).append(past)
            self._by_prefix.setdefault(_chain(match.digest, key), []).append(past)


def _closest(candidates: Sequence[PastReply], sent: Message) -> PastReply:
    """Choose among replies that read the same: by the calls' ids, the reasoning and the spaces, or else the latest."""
    reasoning = sent.reasoning.strip() or split_thinking(sent.text)[0]

    def likeness(past: PastReply) -> tuple[bool, ...]:
        given = past.message
        same_ids = [call.id for call in given.calls] == [call.id for call in sent.calls]
        return same_ids, given.reasoning == reasoning, given.text == sent.text

    return max(reversed(candidates), key=likeness)


def _key(message: Message, media: Sequence[MediaRef]) -> bytes:
    """Digest a message without what agents change in passing: ids, and a reply's reasoning, spaces and JSON style."""
    if message.role != "assistant":
        parts = [part if isinstance(part, str) else _medium_key(media[part]) for part in message.parts]
        return _digest([message.role, parts])
    calls = [[call.name, json.loads(call.arguments, parse_float=_number)] for call in message.calls]
    return _digest([message.role, split_thinking(message.text)[1].strip(), calls])


def _number(text: str) -> float | int:
    """Read 1.0 as 1, as an agent in JavaScript writes it."""
    return int(value) if (value := float(text)).is_integer() else value


def _medium_key(ref: MediaRef) -> list[str]:
    files = ref.source if isinstance(ref.source, tuple) else (ref.source,)
    names = (hashlib.sha256(file).hexdigest() if isinstance(file, bytes) else str(file) for file in files)
    return [ref.kind, repr(ref.options), *names]


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _chain(prefix: bytes, key: bytes) -> bytes:
    return hashlib.sha256(prefix + key).digest()
