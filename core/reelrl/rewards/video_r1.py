"""Score Video-R1's five problem types (arXiv 2503.21776). Each function takes an answer and a ground truth."""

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
    """Score 1 if the numbers are equal at two decimals, and both or neither contain a point or comma."""
    expected, given = _true_number(truth), _number(answer)
    same_form = bool(re.search("[.,]", answer)) == bool(re.search("[.,]", truth))
    return float(given is not None and same_form and round(given, 2) == round(expected, 2))


def regression(answer: str, truth: str) -> float:
    """Return 1 minus the relative error, clipped at 0."""
    expected, given = _true_number(truth), _number(answer)
    return 0.0 if given is None else max(0.0, 1 - abs(given - expected) / (abs(expected) + 1e-9))


def ocr(answer: str, truth: str) -> float:
    """Return 1 minus the word error rate, clipped at 0."""
    expected, given = truth.split(), answer.split()
    edits = list(range(len(expected) + 1))
    for i, word in enumerate(given, 1):
        diagonal, edits[0] = edits[0], i
        for j, wanted in enumerate(expected, 1):
            diagonal, edits[j] = edits[j], min(edits[j] + 1, edits[j - 1] + 1, diagonal + (word != wanted))
    return max(0.0, 1 - edits[-1] / max(1, len(expected)))


@cache
def _rouge() -> Any:
    """Build a ROUGE scorer that treats each CJK character as a word. The default tokenizer drops them."""
    from rouge_score import rouge_scorer, tokenizers

    stemmed = tokenizers.DefaultTokenizer(use_stemmer=True).tokenize

    def tokenize(text: str) -> list[str]:
        return [word for i, part in enumerate(_CJK.split(text)) for word in ([part] if i % 2 else stemmed(part))]

    return rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=SimpleNamespace(tokenize=tokenize))


def free_form(answer: str, truth: str) -> float:
    """Return the mean F-measure of ROUGE-1, ROUGE-2 and ROUGE-L, with stemming."""
    return fmean(score.fmeasure for score in _rouge().score(truth, answer).values()) if answer else 0.0


SCORES: dict[str, Callable[[str, str], float]] = {
    "multiple choice": lambda answer, truth: float(answer == truth),
    "numerical": numerical,
    "ocr": ocr,
    "free-form": free_form,
    "regression": regression,
}
