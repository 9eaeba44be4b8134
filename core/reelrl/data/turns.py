"""Split a conversation into SFT examples, one for each assistant turn."""

from dataclasses import replace

from reelrl.errors import InputError
from reelrl.types import Question


def _context_before(question: Question, index: int) -> Question:
    messages = question.messages[:index]
    media = sum(isinstance(part, int) for message in messages for part in message.parts)
    return replace(question, messages=messages, media=question.media[:media])


def assistant_turns(question: Question, template: str) -> list[tuple[Question, str]]:
    """Return (context, reply) for each assistant turn.

    A row that ends without a reply gets one from `template`, with its ground truth in place of `{answer}`.
    """
    turns = []
    for index, message in enumerate(question.messages):
        if message.role == "assistant":
            if not index or not message.parts or not all(isinstance(part, str) for part in message.parts):
                raise InputError(
                    f"{question.origin}: message {index} is an assistant turn that is first, empty or holds media; "
                    "give it text, after a user turn"
                )
            turns.append((_context_before(question, index), "".join(map(str, message.parts))))
    truth = question.answer
    if question.reply:
        turns.append((question, question.reply))
    elif isinstance(truth, str | int | float | list) and str(truth).strip():
        if isinstance(truth, list) and truth and isinstance(truth[0], str):  # train on the first accepted answer
            truth = truth[0]
        turns.append((question, template.replace("{answer}", str(truth))))
    elif not turns:
        raise InputError(f"{question.origin} has no assistant turn and no ground truth to train on; add one")
    return turns
