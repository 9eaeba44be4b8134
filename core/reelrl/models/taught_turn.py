"""Divide a conversation into the prompt and the text that SFT teaches, with one think block between the two."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from reelrl.data.turn_fields import split_thinking
from reelrl.errors import Unusable
from reelrl.models.chat import MARKER, think_block
from reelrl.types import Message, Question

# At the end of a generation prompt: a think block that is left open, or a closed one that turns thinking off.
_OPEN = re.compile(r"<think>(\s*)\Z")
_CLOSED = re.compile(r"(?:<think>\s*)?</think>\s*\Z")


@dataclass(frozen=True)
class TaughtTurn:
    """A TaughtTurn is an assistant turn as the model should write it, and the prompt that it follows."""

    context: Question
    text: str  # with all that the template writes after it
    prompt_cut: int = 0  # characters to drop from the end of the prompt


def taught_turn(render: Callable[[Question], str], context: Question, reply: Message) -> TaughtTurn:
    """Return what follows the generation prompt when the template writes this reply.

    A reply with reasoning turns the template's thinking on, if it needs that and the row does not say otherwise.
    """
    inline, text = split_thinking(reply.text)
    if reply.reasoning and inline is not None:
        raise Unusable(f"{context.origin}: a reply has both a think block and a reasoning field; keep one")
    reasoning = reply.reasoning or inline or ""
    may_switch = reasoning and context.thinking is None
    for asked in [context, replace(context, thinking=True)] if may_switch else [context]:
        prompt, whole = render(asked), render(_with_reply(asked, reply))
        taught = whole[len(prompt) :]
        is_whole = reasoning in taught and text.strip() in taught
        if whole.startswith(prompt) and is_whole and _has_one_block(prompt, taught, reply):
            return TaughtTurn(asked, taught)
    return _composed(render, asked, replace(reply, parts=(text,) if text else (), reasoning=reasoning))


def _with_reply(question: Question, reply: Message) -> Question:
    return replace(question, messages=(*question.messages, reply))


def _has_one_block(prompt: str, taught: str, reply: Message) -> bool:
    """Return whether the taught text goes on from the prompt's think block, if there is one, and starts no other."""
    if taught.count("</think>") > max(1, reply.text.count("</think>")):  # the template has added an empty one
        return False
    is_open = bool(_OPEN.search(prompt))
    if not is_open and not _CLOSED.search(prompt):
        return True
    return ("</think>" in taught) == is_open and not taught.lstrip().startswith("<think>")


def _composed(render: Callable[[Question], str], context: Question, reply: Message) -> TaughtTurn:
    """Write the think block here, for a template that drops reasoning or writes a finished turn unlike its prompt."""
    if "<think>" in reply.reasoning or "</think>" in reply.text or reply.text.lstrip().startswith("<think>"):
        raise Unusable(f"{context.origin}: a reply has think tags other than one block at its start; correct it")
    before, found, _ = render(_with_reply(context, Message("assistant", (MARKER,)))).partition(MARKER)
    whole = render(_with_reply(context, replace(reply, reasoning="")))
    body, prompt = whole[len(before.rstrip()) :].lstrip(), render(context)
    if not found or not whole.startswith(before.rstrip()) or reply.text.strip() not in body:
        raise Unusable(f"{context.origin}: the chat template does not write all of a reply; correct or remove the row")
    if opening := _OPEN.search(prompt):
        return TaughtTurn(context, f"{reply.reasoning}{opening[1]}</think>{opening[1] * 2}{body}")
    if not reply.reasoning:
        return TaughtTurn(context, body)
    if (closed := _CLOSED.search(prompt)) and context.thinking is False:
        raise Unusable(f"{context.origin}: a reply has reasoning, and enable_thinking is false; remove one of them")
    return TaughtTurn(context, think_block(reply.reasoning) + body, len(closed[0]) if closed else 0)
