"""Split a conversation into SFT examples, one for each assistant turn that is to be learnt."""

import json
from collections.abc import Iterator
from dataclasses import replace

from reelrl.errors import InputError
from reelrl.types import Message, Question


def _context_before(question: Question, index: int) -> Question:
    messages = question.messages[:index]
    media = sum(isinstance(part, int) for message in messages for part in message.parts)
    return replace(question, messages=messages, media=question.media[:media])


def assistant_turns(question: Question, template: str) -> list[tuple[Question, Message]]:
    """Return (context, reply) for each assistant turn that carries a loss.

    A row that ends without a reply gets one from `template`, with its ground truth in place of `{answer}`.
    """
    turns = []
    for index, message in enumerate(question.messages):
        if message.role == "assistant":
            is_text = all(isinstance(part, str) for part in message.parts)
            if message.loss and (not index or message.is_empty or not is_text):
                raise InputError(
                    f"{question.origin}: message {index} is an assistant turn that is first, empty or holds media; "
                    "give it text, after a user turn, or loss: false"
                )
            turns.append((_context_before(question, index), message))
    truth = question.answer
    if question.reply:
        turns.append((question, question.reply))
    elif isinstance(truth, str | int | float | list) and str(truth).strip():
        if isinstance(truth, list) and truth and isinstance(truth[0], str):  # train on the first accepted answer
            truth = truth[0]
        turns.append((question, Message("assistant", (template.replace("{answer}", str(truth)),))))
    elif not turns:
        raise InputError(f"{question.origin} has no assistant turn and no ground truth to train on; add one")
    if not (learnt := [(context, reply) for context, reply in turns if reply.loss]):
        raise InputError(f"{question.origin} marks every assistant turn as not to be learnt; remove the row")
    return learnt


def turn_warnings(question: Question) -> Iterator[str]:
    """Yield what a row's turns hold that does not reach the model or the loss, worded to follow "rows with"."""
    for role, key in sorted({(turn.role, key) for turn in question.turns for key in json.loads(turn.unread or "{}")}):
        yield f"a key {key} on a turn of the {role}, which is not read; remove it, or move it into the content"
    if question.reply and not any(turn.loss for turn in question.turns if turn.role == "assistant"):
        yield "every assistant turn marked as not to be learnt, which SFT refuses"
    if "tools" in question.extra and not question.tools:
        yield "a column tools that holds no function schemas, so the model is not told of them"
