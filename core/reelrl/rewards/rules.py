"""Define the built-in rules for text, values, time spans and Video-R1, and choose one from a ground truth's form."""

import re

from reelrl.rewards.choice import ChoiceRule
from reelrl.rewards.extraction import BARE_WORDS
from reelrl.rewards.notation import plain
from reelrl.rewards.rule import Rule, accepted_answers, comparable
from reelrl.rewards.values import Equivalent, Value, is_only_values, same_values, stated_values
from reelrl.rewards.video_r1 import SCORES, problem_type
from reelrl.types import Question

TIME = r"\d{1,9}(?::\d\d){0,2}(?:\.\d+)?"
_SPAN = re.compile(rf"[\[(]?(?:from )?({TIME}) ?(s|sec|seconds)? ?(?:-|,|to) ?({TIME}) ?(s|sec|seconds)?[\])]?")
_FORMAT = re.compile(r"\s*(?:<think>)?(?P<thought>.*?)</think>\s*<answer>(?P<answer>.*?)</answer>\s*", re.S)
# A date, a phone number or a code such as 3-1 is text, though it could be read as arithmetic.
_CODE = re.compile(r"\d+(?:[-.:/ ]\d+)+|[A-Za-z\d-]*[A-Z][A-Za-z\d-]*")
_CLAUSE_END = re.compile(r"[.!]\**\s+|。|\n|,? (?=because|since)|因为")


class ExactRule(Rule):
    """An ExactRule scores 1 for the same text, ignoring case, decoration, a leading article and end punctuation."""

    def __init__(self, question: Question, equivalent: Equivalent) -> None:
        super().__init__(question, equivalent)
        self._accepted = {_without_spacing(truth) for truth in accepted_answers(question.answer)}

    def score(self, answer: str) -> float:
        """Sentences may follow the answer, unless they offer another."""
        ends = [end.start() for end in _CLAUSE_END.finditer(answer[:2000]) if not _offers_another(answer[end.end() :])]
        return float(any(_without_spacing(answer[:end]) in self._accepted for end in [len(answer), *ends]))


def _without_spacing(text: str) -> str:
    return re.sub(r" ?([^\w ]) ?", r"\1", comparable(text))


def _offers_another(rest: str) -> bool:
    sentence = re.split(r"[.!\n。]", rest.strip())[0]
    is_hedge = re.match(r"\W*(?:(?:or|alternatively|maybe|perhaps|it (?:could|might|may))\b|或)", sentence, re.I)
    return bool(is_hedge) or (len(sentence.split()) < BARE_WORDS and len(sentence) < 20 and sentence.isascii())


class MathRule(Rule):
    """A MathRule scores 1 for a number or an expression of the same value, or for all values of a list."""

    def __init__(self, question: Question, equivalent: Equivalent) -> None:
        super().__init__(question, equivalent)
        self._truths = accepted_answers(question.answer)
        self._accepted = [stated_values(truth) for truth in self._truths]
        if all(self._accepted):
            self.has_value = lambda sentence: bool(stated_values(sentence))

    def score(self, answer: str) -> float:
        if comparable(answer) in map(comparable, self._truths) and "!" not in answer:
            return 1.0
        given = stated_values(answer) or [Value(plain(answer))]
        accepted = (own or [Value(plain(truth))] for truth, own in zip(self._truths, self._accepted, strict=True))
        return float(any(same_values(expected, given, self.equivalent) for expected in accepted))


class NumericRule(MathRule):
    """A NumericRule is a MathRule whose ground truth has to be one number."""

    def __init__(self, question: Question, equivalent: Equivalent) -> None:
        super().__init__(question, equivalent)
        if not all(len(values) == 1 for values in self._accepted):
            raise ValueError(f"the ground truth {question.answer!r} is not one number")


class TemporalIouRule(Rule):
    """A TemporalIouRule scores the intersection over union of two time spans, in seconds or [h:]mm:ss."""

    def __init__(self, question: Question, equivalent: Equivalent) -> None:
        super().__init__(question, equivalent)
        self._span = _times(" ".join(accepted_answers(question.answer)))
        self.has_value = lambda sentence: len(_times(sentence)) > 1
        if len(self._span) != 2 or self._span[0] >= self._span[1]:
            raise ValueError(f"the ground truth {question.answer!r} is not a span [start, end]")

    def score(self, answer: str) -> float:
        if len(span := _times(answer)) != 2 or span[0] >= span[1]:
            return 0.0
        overlap = min(span[1], self._span[1]) - max(span[0], self._span[0])
        return max(0.0, overlap) / (max(span[1], self._span[1]) - min(span[0], self._span[0]))


def _times(text: str) -> list[float]:
    return [seconds(stamp) for stamp in re.findall(TIME, text)]


def seconds(stamp: str) -> float:
    """Return the value of a time that is written in seconds or as [h:]mm:ss."""
    return sum(float(part) * 60**place for place, part in enumerate(stamp.split(":")[::-1]))


class VideoR1Rule(Rule):
    """A VideoR1Rule gives Video-R1's score for the row's `problem_type`."""

    def __init__(self, question: Question, equivalent: Equivalent) -> None:
        super().__init__(question, equivalent)
        if (kind := problem_type(question.extra)) not in SCORES:
            given = question.extra.get("problem_type")
            raise ValueError(f"its problem_type is {given!r}, and not one of {', '.join(SCORES)}")
        self._score, self._truths = SCORES[kind], accepted_answers(question.answer)
        self.score("")  # which refuses a ground truth of the wrong form

    def score(self, answer: str) -> float:
        return max(self._score(answer, truth) for truth in self._truths)


def format_reward(reply: str) -> float:
    """Score 1 for one think block followed by one answer block. `<think>` is optional: Qwen3.5's prompt ends in it."""
    if any(reply.count(tag) != 1 for tag in ("</think>", "<answer>", "</answer>")):
        return 0.0
    match = _FORMAT.fullmatch(reply)
    return float(bool(match and match["answer"].strip() and "<think>" not in match["thought"] + match["answer"]))


RULES: dict[str, type[Rule]] = {
    "exact": ExactRule,
    "choice": ChoiceRule,
    "numeric": NumericRule,
    "math": MathRule,
    "temporal_iou": TemporalIouRule,
    "video_r1": VideoR1Rule,
}


def infer_rule(question: Question) -> str:
    """Choose a rule from the row's problem type, or else from the form of the ground truth."""
    truth = question.answer
    if problem_type(question.extra) in SCORES:
        return "video_r1"
    if isinstance(truth, list) and len(truth) == 2 and all(isinstance(t, int | float) for t in truth):
        return "temporal_iou"
    truths = accepted_answers(truth)
    if len(truths) == 1 and (question.extra.get("options") or re.fullmatch(r"\(?[A-J]\)?", truths[0])):
        return "choice"
    if (span := written_span(truth)) and (question.modality == "video" or re.search(r"[.:s]", span)):
        return "temporal_iou"
    if not all(is_only_values(text) for text in truths):
        return "math" if any(re.search(r"\\(?!text)[a-zA-Z]|\^", text) for text in truths) else "exact"
    if all(len(values := stated_values(text)) == 1 and values[0].number is not None for text in truths):
        return "numeric"
    return "exact" if any(map(_CODE.fullmatch, truths)) else "math"


def written_span(truth: object) -> str | None:
    """Return the ground truth if it is text that could be a time span: two times, of which the first is earlier."""
    text = plain(accepted_answers(truth)[0]) if isinstance(truth, str) else ""
    is_pair = _SPAN.fullmatch(text) and not re.fullmatch(r"\(.*|\d{1,3},\d{3}", text)
    return text if is_pair and len(times := _times(text)) == 2 and times[0] < times[1] else None
