"""The second step of scoring reads the values that an answer states, and compares them with the ground truth."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from reelrl.rewards.extraction import COPULA
from reelrl.rewards.notation import plain, with_digits

Equivalent = Callable[[str, str], bool]  # (the ground truth, an answer), both in LaTeX
MAX_CHARACTERS = 1000  # of one value

# The first name of a unit stands for the others. Two values whose units differ are not the same.
_UNITS = [
    *(f"{p}m|{prefix}met(?:er|re)s?" for p, prefix in [("m", "milli"), ("c", "centi"), ("d", "deci"), ("k", "kilo")]),
    *("m|met(?:er|re)s?", "ft|feet|foot", "inch|inches|in(?= *(?:\\^|\\.|$))", "yd|yards?", "mi|miles?"),
    *("mg|milligrams?", "kg|kilograms?", "g|grams?", "lb|lbs|pounds?", "oz|ounces?"),
    *("ml|mL|millilit(?:er|re)s?", "l|L|lit(?:er|re)s?", "ms", "s|secs?|seconds?", "min|mins|minutes?", "h|hrs?|hours?"),
    *("°|° ?[CF]|degrees?", "mph", "Hz", "Pa", "kJ", "J", "N", "V", "W", "K", "st|nd|rd|th"),
]
_UNIT = re.compile(rf"(?: ?(?:square|sq\.?|cubic))? ?(?:{'|'.join(f'({names})' for names in _UNITS)})(?![a-zA-Z])")
_UNIT_END = re.compile(r"(?: ?/ ?[a-zA-Z]{1,3}\b)?(?: ?\^ ?\{?-?\d\}?)?(?! ?[-+=*^] ?[\d(\\])")
_FUNCTIONS = re.compile(r"(?<![\\a-zA-Z])(?=(?:sin|cos|tan|ln|exp|log)(?:[(_^]| \d)|pi\b)")
_TOKEN = re.compile(
    r"(?P<math>\\begin\{.*\\end\{\w+\}|\\[a-zA-Z]+|\\.|(?<=\d)[a-z]{1,3}\b)"
    r"|(?P<word>(?:-?[A-Za-zÀ-ÿ]{3,}|\b(?i:is|of|or|to|in|so|be|it|we|by|as|at|on|an|if|no|my|do|up|he)\b"
    r"|\b[aAI](?= [\w\\]))(?:['’]\w+)?(?: ?\^ ?\{?\d\}?)?|['’]s\b|[^\x00-ʯͰ-Ͽ]|[\"?#]|\.(?!\d)|:(?= ?[^\d ]|$)|(?<![\d ]):)"
    r"|(?P<separator>[,;]|(?<=\d) (?=\d+(?![\d/])|\([\d./%]+\)|-\d))|(?P<open>[({\[])|(?P<close>[)}\]])|.",
    re.S,
)
_REASON = re.compile(r"\b(?:because|since|which|as)\b|因为| \((?!or\b|maybe\b)(?=[^()]*[a-z]{2,} )", re.I)
_OR = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b|或", re.I)
_JOINER = re.compile(r"\W*(?:\w+\b)?(?:\W*(?:and|to|out of|和))?\W*")
_DENIED = re.compile(r"(?:\b(?:not|than|at least|at most|over|under|between)|n['’]t|不是)\W*(?:(?:be|equal to)\W*)?$", re.I)
_RELATION = re.compile(r"(?<![<>!])=|\\approx")
_PLAIN_NUMBER = re.compile(r"([-+]?)(?:(\d+) ?(?= \d+/|\\frac))? ?(?:(\d*\.?\d+(?:[eE][-+]?\d{1,3})?)(?: ?/ ?(\d+))?|\\frac\{(-?\d+)\}\{(\d+)\})")


@dataclass(frozen=True)
class Value:
    """A Value is one number or expression in LaTeX. It may be a chain of equations."""

    latex: str
    unit: int | None = None  # an index into the known units

    @property
    def number(self) -> Fraction | None:
        """Return the value of an integer, a decimal, a fraction or a mixed number, with any percent sign ignored."""
        text = self.latex.rstrip("% ")
        if len(text) > MAX_CHARACTERS or not (match := _PLAIN_NUMBER.fullmatch(text)):
            return None
        sign, whole, top, bottom = match[1], match[2], match[3] or match[5], int(match[4] or match[6] or 1)
        return (int(whole or 0) + Fraction(top) / bottom) * (-1 if sign == "-" else 1) if bottom else None


def stated_values(text: str) -> list[Value]:
    """Return the value that a phrase states, with any that are listed or offered beside it.

    In prose that is the first value after the last "is" or "=", so "the area of the 3 squares is 12 cm²" states 12.
    """
    text = _FUNCTIONS.sub(r"\\", with_digits(plain(text)))
    found = list(_values_in(text))
    if found and _is_stated(text, found[0]) and (reason := _REASON.search(text, found[0][2])):
        before = [each for each in found if each[1] < reason.start()]
        is_explanation = reason[0].lower() != "which" or len(before) == 1  # in a working, "which" leads to the result
        found = before if is_explanation and not _OR.search(text, reason.end()) else found
    gaps = [text[end:start] for end, (_, start, _) in zip([0, *(each[2] for each in found)], found, strict=False)]
    kept = [(value, gap) for (value, _, _), gap in zip(found, gaps, strict=True) if not _DENIED.search(gap)]
    if not kept:
        return []
    anchors = [n for n, (value, gap) in enumerate(kept) if COPULA.search(gap) or _RELATION.search(value.latex)]
    first = last = anchors[-1] if anchors else 0
    while first and _joins(kept[first][1]):
        first -= 1
    while last + 1 < len(kept) and _joins(kept[last + 1][1]):
        last += 1
    return [value for value, _ in kept[first : last + 1]]


def is_only_values(text: str) -> bool:
    """Return whether the text consists of numbers or expressions, with no words but their units."""
    text = _FUNCTIONS.sub(r"\\", plain(text))
    rest, found = list(text), list(_values_in(text))
    for _, start, end in found:
        rest[start:end] = " " * (end - start)
    return bool(found) and not re.search(r"\b(?!(?:or|and)\b)\w", "".join(rest))


def _is_stated(text: str, found: tuple[Value, int, int]) -> bool:
    before = text[: found[1]]
    return not before.strip() or bool(COPULA.search(before))


def _joins(gap: str) -> bool:
    return bool(_OR.search(gap) or (_JOINER.fullmatch(gap) and not COPULA.search(gap)))


def _values_in(text: str) -> Iterator[tuple[Value, int, int]]:
    """Yield each run of mathematics between the words, with its start and its end, which includes a unit."""
    start = position = depth = 0
    while position <= len(text):
        token = _TOKEN.match(text, position)
        kind, end = (token.lastgroup, token.end()) if token else ("word", position + 1)
        follows_value = position > start and re.search(r"[\d})]$|\\pi ?$", text[max(start, position - 4) : position])
        unit = _UNIT.match(text, position) if follows_value and not depth else None
        unit_end = _UNIT_END.match(text, unit.end()) if unit else None
        if unit_end or not token or (kind in ("word", "separator") and not depth):
            latex = _balanced(text[start:position])
            if re.search(r"\d|\\[a-zA-Z]|[a-z] ?[-+*/^] ?[a-z]\b", latex):
                yield Value(latex, unit.lastindex if unit and unit_end else None), start, unit_end.end() if unit_end else position
            start = end = unit_end.end() if unit_end else end
        elif kind == "open" and not re.match(r"\([^()]*(?<!\\)\b[a-z]{2,}\b(?<!\b[a-z]{2})|\(or\b", text[position:]):
            depth += 1
        elif kind == "close":
            depth = max(0, depth - 1)
        position = end


def _balanced(latex: str) -> str:
    """Strip what a value has picked up from the prose around it."""
    latex = latex.replace("°", "").strip(" -" if latex.strip() == "-" else " ").rstrip(" (=-*").lstrip(" )*")
    if latex.startswith("(") and not re.search(r"[)\]]", latex):
        return latex[1:].strip()
    return latex[:-1].strip() if latex.endswith(")") and not re.search(r"[(\[]", latex) else latex


def same_values(expected: list[Value], given: list[Value], equivalent: Equivalent) -> bool:
    """Return whether each given value is an expected one, and none of those is missing."""
    matched: set[int] = set()
    for value in given:
        if not (own := {n for n, truth in enumerate(expected) if _same(truth, value, equivalent)}):
            return False
        matched |= own
    return len(matched) == len(expected)


def _same(truth: Value, given: Value, equivalent: Equivalent) -> bool:
    if truth.unit and given.unit and truth.unit != given.unit:
        return False
    if assignment := re.fullmatch(r"[a-zA-Z]{1,2} ?= ?([^=a-zA-Z]+)", truth.latex):
        truth = Value(assignment[1])
    if not _RELATION.search(truth.latex):
        # Of "x = 2\pi \approx 6.28", the form of the ground truth says which side was asked for.
        is_decimal = re.fullmatch(r"-?[\d.]+ ?%?", truth.latex)
        sides = _RELATION.split(given.latex if is_decimal else re.split(r"(?<=[\d}i)]) *\\approx", given.latex)[0])
        given = Value(sides[-1].strip())
    if truth.latex.replace(" ", "") == given.latex.replace(" ", "") and truth.number == given.number:
        return True
    if (expected := truth.number) is not None and (number := given.number) is not None:
        scale = Fraction(100) ** (truth.latex.endswith("%") - given.latex.endswith("%"))
        tolerance = 0 if expected.denominator == 1 else abs(expected) / 10**6
        return min(abs(number - expected), abs(number * scale - expected)) <= tolerance
    return len(given.latex) <= MAX_CHARACTERS and equivalent(truth.latex, given.latex)


def math_verify_equal(truth: str, answer: str) -> bool:
    """Ask math-verify. Its own timeouts are off, because the Scorer kills the worker that runs this instead."""
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that those timeouts are off
    config = LatexExtractionConfig(normalization_config=LatexNormalizationConfig(units=False, boxed="none"))
    expected, given = (parse(f"${text}$", [config], parsing_timeout=None) for text in (truth, answer))
    return bool(expected and given and verify(expected, given, timeout_seconds=None))
