"""The scores of Video-R1's five problem types (arXiv 2503.21776), each of (answer, truth)."""

import math
import re
from collections.abc import Callable
from functools import cache
from statistics import fmean
from types import SimpleNamespace
from typing import Any

_CJK = re.compile("([\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af])")


def problem_type(extra: dict[str, Any]) -> str:
    return str(extra.get("problem_type", "")).strip().lower()


def _number(text: str) -> float | None:
    try:
        number = float(text.replace(",", ""))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _true_number(truth: str) -> float:
    if (number := _number(truth)) is None:
        raise ValueError(f"the ground truth {truth!r} is not a number")
    return number


def numerical(answer: str, truth: str) -> float:
    """Equal at two decimals, and written with a point or comma on both sides or on neither."""
    expected, given = _true_number(truth), _number(answer)
    same_form = bool(re.search("[.,]", answer)) == bool(re.search("[.,]", truth))
    return float(given is not None and same_form and round(given, 2) == round(expected, 2))


def regression(answer: str, truth: str) -> float:
    """1 - the relative error."""
    expected, given = _true_number(truth), _number(answer)
    return 0.0 if given is None else max(0.0, 1 - abs(given - expected) / (abs(expected) + 1e-9))


def ocr(answer: str, truth: str) -> float:
    """1 - the word error rate."""
    expected, given = truth.split(), answer.split()
    edits = list(range(len(expected) + 1))
    for i, word in enumerate(given, 1):
        diagonal, edits[0] = edits[0], i
        for j, wanted in enumerate(expected, 1):
            diagonal, edits[j] = edits[j], min(edits[j] + 1, edits[j - 1] + 1, diagonal + (word != wanted))
    return max(0.0, 1 - edits[-1] / max(1, len(expected)))


@cache
def _rouge() -> Any:
    """Its own tokenizer drops Chinese, Japanese and Korean, so each such character is made a word."""
    from rouge_score import rouge_scorer, tokenizers

    stemmed = tokenizers.DefaultTokenizer(use_stemmer=True).tokenize

    def tokenize(text: str) -> list[str]:
        return [word for i, part in enumerate(_CJK.split(text)) for word in ([part] if i % 2 else stemmed(part))]

    return rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=SimpleNamespace(tokenize=tokenize))


def free_form(answer: str, truth: str) -> float:
    """The mean F of ROUGE-1, -2 and -L, on stems."""
    return fmean(score.fmeasure for score in _rouge().score(truth, answer).values()) if answer else 0.0


SCORES: dict[str, Callable[[str, str], float]] = {
    "multiple choice": lambda answer, truth: float(answer == truth),
    "numerical": numerical,
    "ocr": ocr,
    "free-form": free_form,
    "regression": regression,
}
