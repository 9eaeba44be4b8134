"""Define the rule-based rewards. Each is a pure function that raises ValueError on a ground truth that it can't use."""

import re
import string
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from reelrl.rewards.answers import final_answers, fold, numbers
from reelrl.rewards.video_r1 import SCORES, problem_type

Rule = Callable[[str, Any, dict[str, Any]], float]  # (reply, ground truth, extra_info)

_LABEL = re.compile(r"\s*\(?([A-Z])[.):]\s+(.*)", re.S)
# A capital on its own, but not the article in "A red car" or the pronoun in "I think".
_LETTER = re.compile(r"(?<![A-Za-z'’])(?![AI] (?!(?:or|and|is)\b)[a-z]{2})([A-Z])(?![A-Za-z'’])|\(([a-z])\)")
_TIME = re.compile(r"\d{1,9}(?::\d\d){0,2}(?:\.\d+)?")
_PLAIN_NUMBER = re.compile(r"-?[\d,]*\.?\d+(?:e[+-]?\d+)?")
_FORMAT = re.compile(r"\s*(?:<think>)?(?P<thought>.*?)</think>\s*<answer>(?P<answer>.*?)</answer>\s*", re.S)
DEFAULT_LETTERS = 10


def has_truth(truth: Any) -> bool:
    return truth is not None and bool(str(truth).strip())


def _truth_text(truth: Any) -> str:
    """Return the ground truth as text, without any `<answer>` tags or box around it."""
    if not has_truth(truth):
        raise ValueError("it has no ground truth (reward_model.ground_truth, answer, solution), or an empty one")
    return final_answers(str(truth))[-1]


def _normalize(text: str) -> str:
    return re.sub(r"^(?:the|an?) ", "", fold(text).lstrip(" \"'*`“").rstrip(" .,;:!?\"'*`。”"))


def exact(reply: str, truth: Any, extra: dict[str, Any]) -> float:
    """Score 1 for the same text, ignoring case, spacing, a leading article and end punctuation.

    A list as the ground truth gives several accepted answers.
    """
    accepted = {_normalize(_truth_text(item)) for item in (truth if isinstance(truth, list) and truth else [truth])}
    return float({_normalize(answer) for answer in final_answers(reply)} <= accepted)


def choice(reply: str, truth: Any, extra: dict[str, Any]) -> float:
    """Score 1 if the reply picks only the correct option, by its letter or by its text in `extra_info.options`."""
    listed = [str(option) for option in extra.get("options") or []]
    options = [label[2] if (label := _LABEL.fullmatch(option)) else option for option in listed]
    names = {
        _normalize(name): i for texts in (options, extra.get("option_aliases") or []) for i, name in enumerate(texts)
    }
    letters = string.ascii_uppercase[: len(options) or DEFAULT_LETTERS]
    text = _truth_text(truth)
    letter = (label[1] if (label := _LABEL.fullmatch(text)) else text.strip("(). ")).upper()
    if len(letter) == 1 and letter in letters:
        right = letters.index(letter)
    elif _normalize(text) in names:
        right, letters = names[_normalize(text)], letters if options != listed else ""
    else:
        raise ValueError(f"the ground truth {text!r} is neither an option's letter nor in extra_info.options")
    chosen = set()
    for answer in final_answers(reply):
        chosen |= _by_letter(answer, letters) | _by_name(answer, names)
    return float(chosen == {right})


def _by_letter(answer: str, letters: str) -> set[int]:
    if re.fullmatch(r"\W*[a-z](?:(?:\W|\bor\b|\band\b)+[a-z]\b)*\W*", answer):
        answer = answer.upper()
    found = {(capital or small).upper() for capital, small in _LETTER.findall(answer)}
    return {letters.index(letter) for letter in found if letter in letters}


def _by_name(answer: str, names: dict[str, int]) -> set[int]:
    text, found = fold(answer), set()
    for name in sorted(filter(None, names), key=len, reverse=True):  # "dark red" is no mention of "red"
        edge = "[a-z0-9]" if name.isascii() else "(?!)"
        text, mentions = re.subn(rf"(?<!{edge}){re.escape(name)}(?!{edge})", " ", text)
        if mentions:
            found.add(names[name])
    return found


def numeric(reply: str, truth: Any, extra: dict[str, Any]) -> float:
    """Score 1 if the reply gives one number, in digits or words, that matches the ground truth.

    Integers must be equal. Other numbers may differ by a relative 1e-6.
    """
    if len(expected := numbers(_truth_text(truth))) != 1:
        raise ValueError(f"the ground truth {truth!r} is not one number")
    given = {number for answer in final_answers(reply) for number in numbers(answer)}
    tolerance = 0 if expected[0].denominator == 1 else abs(expected[0]) * Fraction(1, 10**6)
    return float(bool(given) and all(abs(number - expected[0]) <= tolerance for number in given))


def temporal_iou(reply: str, truth: Any, extra: dict[str, Any]) -> float:
    """Return the intersection over union of the reply's time span and the true one, in seconds or [h:]mm:ss."""
    expected = _times(_truth_text(truth))
    if len(expected) != 2 or expected[0] >= expected[1]:
        raise ValueError(f"the ground truth {truth!r} is not a span [start, end]")
    spans = {_times(answer) for answer in final_answers(reply)}
    if len(spans) != 1 or len(span := spans.pop()) != 2 or span[0] >= span[1]:
        return 0.0
    overlap = min(span[1], expected[1]) - max(span[0], expected[0])
    return max(0.0, overlap) / (max(span[1], expected[1]) - min(span[0], expected[0]))


def _times(text: str) -> tuple[float, ...]:
    stamps = (stamp.split(":")[::-1] for stamp in _TIME.findall(text))
    return tuple(sum(float(part) * 60**place for place, part in enumerate(parts)) for parts in stamps)


def format_reward(reply: str, truth: Any, extra: dict[str, Any]) -> float:
    """Score 1 for one think block followed by one answer block. `<think>` is optional: Qwen3.5's prompt ends in it."""
    if any(reply.count(tag) != 1 for tag in ("</think>", "<answer>", "</answer>")):
        return 0.0
    match = _FORMAT.fullmatch(reply)
    return float(bool(match and match["answer"].strip() and "<think>" not in match["thought"] + match["answer"]))


def maths(reply: str, truth: Any, extra: dict[str, Any]) -> float:
    """Score 1 if math-verify finds the answers equal. Its timeouts are off, because the worker is killed instead."""
    from math_verify import parse, verify

    def read(text: str) -> list[Any]:
        is_prose = "$" in text or re.search(r"\\[(\[]|(?<![\\a-zA-Z{])[a-zA-Z]{2,} ", text)
        return parse(text if is_prose else f"${text}$", parsing_timeout=None)

    text = _truth_text(truth)
    if not (expected := read(text)):
        raise ValueError(f"math-verify can't read the ground truth {truth!r}")
    answers = final_answers(reply)
    if answers == [reply.strip()]:  # nothing is marked, so the last sentence has to be the answer
        answers = re.split(r"(?<=[.!?])\s+|\n", answers[0])[-1:]
    if not re.search(r"\bor\b|,|\\pm", text):
        answers = [part for answer in answers for part in re.split(r"\bor\b|或|, ", answer)]
    given = list(filter(None, map(read, filter(str.strip, answers))))
    return float(bool(given) and all(verify(expected, answer, timeout_seconds=None) for answer in given))


def video_r1(reply: str, truth: Any, extra: dict[str, Any]) -> float:
    """Return Video-R1's score for `extra_info.problem_type`. Of several answers, the lowest score counts."""
    if (score := SCORES.get(problem_type(extra))) is None:
        raise ValueError(f"its problem_type is {extra.get('problem_type')!r}, and not one of {', '.join(SCORES)}")
    return min(score(answer, _truth_text(truth)) for answer in final_answers(reply))


RULES: dict[str, Rule] = {
    "exact": exact,
    "choice": choice,
    "numeric": numeric,
    "math": maths,
    "temporal_iou": temporal_iou,
    "format": format_reward,
    "video_r1": video_r1,
}


def infer_rule(truth: Any, extra: dict[str, Any]) -> str:
    """Choose a rule from the row's problem type, or else from the form of the ground truth."""
    if problem_type(extra) in SCORES:
        return "video_r1"
    if isinstance(truth, list):
        return "temporal_iou" if len(truth) == 2 and all(isinstance(t, int | float) for t in truth) else "exact"
    text = _truth_text(truth)
    if extra.get("options") or re.fullmatch(r"\(?[A-J]\)?", text):
        return "choice"
    if _PLAIN_NUMBER.fullmatch(text) and len(numbers(text)) == 1:
        return "numeric"
    return "math" if re.search(r"\\[a-zA-Z]|\^|^-?\d+/\d+$", text) else "exact"
