"""Split a conversation at its assistant turns."""

from dataclasses import replace

from reelrl.errors import InputError
from reelrl.types import Question


def _before(question: Question, index: int) -> Question:
    messages = question.messages[:index]
    media = sum(isinstance(part, int) for message in messages for part in message.parts)
    return replace(question, messages=messages, media=question.media[:media])


def assistant_turns(question: Question, template: str) -> list[tuple[Question, str]]:
    """(all that came before, the reply) for each. A row that ends without a reply gets its ground truth as one."""
    turns = []
    for index, message in enumerate(question.messages):
        if message.role == "assistant":
            if not index or not message.parts or not all(isinstance(part, str) for part in message.parts):
                raise InputError(
                    f"{question.origin}: message {index} is an assistant turn that is first, empty or holds media; "
                    "give it text, after a user's turn"
                )
            turns.append((_before(question, index), "".join(map(str, message.parts))))
    truth = question.answer
    if question.reply:
        turns.append((question, question.reply))
    elif isinstance(truth, str | int | float | list) and str(truth).strip():
        if isinstance(truth, list) and truth and isinstance(truth[0], str):  # of alternatives, the first
            truth = truth[0]
        turns.append((question, template.replace("{answer}", str(truth))))
    elif not turns:
        raise InputError(f"{question.origin} has no assistant turn and no ground truth to learn; add one")
    return turns
