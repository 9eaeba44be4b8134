"""A Rule scores answers against one question's ground truth."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from reelrl.rewards.extraction import final_answer
from reelrl.rewards.notation import plain
from reelrl.rewards.values import Equivalent
from reelrl.types import Question

_TRUTH_KEYS = ("target", "answer", "answers", "ground_truth", "aliases", "text", "value")


class Rule(ABC):
    """A Rule is built for one question, and raises ValueError then if it can't use the ground truth."""

    # Tells whether a sentence holds the kind of value that the rule reads. A rule for free text has none.
    has_value: Callable[[str], bool] | None = None

    def __init__(self, question: Question, equivalent: Equivalent) -> None:
        self.equivalent = equivalent

    @abstractmethod
    def score(self, answer: str) -> float:
        """Score one answer that was found in a reply."""


def has_truth(truth: Any) -> bool:
    """Return whether a row's ground truth is more than nothing or blanks."""
    return truth is not None and bool(str(truth).strip())


def accepted_answers(truth: Any) -> list[str]:
    """Return the ground truth's alternatives as text, each without any answer tags or box around it."""
    if isinstance(truth, dict):
        if not (found := [truth[key] for key in _TRUTH_KEYS if has_truth(truth.get(key))]):
            raise ValueError(f"the ground truth {truth!r:.60} has none of the fields {', '.join(_TRUTH_KEYS)}")
        truth = found
    if isinstance(truth, list) and truth:
        return [answer for item in truth for answer in accepted_answers(item)]
    if not has_truth(truth) or truth == []:
        raise ValueError("it has no ground truth (reward_model.ground_truth, answer, solution), or an empty one")
    return [final_answer(str(truth))]


def comparable(text: str) -> str:
    """Remove case, spacing, decoration, a leading article and end punctuation."""
    stripped = plain(text).casefold().lstrip(" \"'*“").rstrip(" .,;:!?\"'*。”")
    return re.sub(r"^(?:the|an?) ", "", stripped) or text.strip()
