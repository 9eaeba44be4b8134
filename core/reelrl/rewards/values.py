"""The second step of scoring reads the values that an answer states, and compares them with the ground truth."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from reelrl.rewards.extraction import COPULA
from reelrl.rewards.notation import plain, with_digits

Equivalent = Callable[[str, str], bool]  # (the ground truth, an answer), both in LaTeX
MAX_CHARACTERS = 1000  # of one value

# The first name of a unit stands for the others. Two values whose units differ are not the same.
_UNITS = [
    *(
        "mm|millimet(?:er|re)s?|毫米",
        "cm|centimet(?:er|re)s?|厘米",
        "dm|decimet(?:er|re)s?",
        "km|kilomet(?:er|re)s?|千米",
    ),
    *("m|met(?:er|re)s?|米", "ft|feet|foot", "inch|inches|in(?= *(?:\\^|\\.|$))", "yd|yards?", "mi|miles?"),
    *("mg|milligrams?", "kg|kilograms?", "g|grams?", "lb|lbs|pounds?", "oz|ounces?"),
    *("ml|mL|millilit(?:er|re)s?", "l|L|lit(?:er|re)s?"),
    *("ms", "s|secs?|seconds?", "min|mins|minutes?", "h|hrs?|hours?"),
    *("°(?: ?[CF])?|degrees?|度", "mph", "Hz", "Pa", "kJ", "J", "N", "V", "W", "K", "st|nd|rd|th"),
]
_UNIT = re.compile(rf"(?: ?(?:square|sq\.?|cubic))? ?(?:{'|'.join(f'({names})' for names in _UNITS)})(?![a-zA-Z])")
_UNIT_END = re.compile(r"(?: ?/ ?[a-zA-Z]{1,3}\b)?(?: ?\^ ?\{?-?\d\}?)?(?! ?[-+=*^] ?[\d(\\])")
_FUNCTIONS = re.compile(r"(?<![\\a-zA-Z])(?=(?:sin|cos|tan|ln|exp|log)(?:[(_^]| \d)|pi\b)")
_SHORT_WORDS = "is|of|or|to|in|so|be|it|we|by|as|at|on|an|if|no|my|do|up|he"  # other pairs of letters are products
_TOKEN = re.compile(
    r"(?P<math> \\begin\{.{0,1000}\\end\{\w+\} | \\[a-zA-Z]+ | \\. | (?<=\d)[a-z]{1,3}\b )"
    rf"| (?P<prose> (?: -?[A-Za-zÀ-ÿ]{{3,}} | \b(?i:{_SHORT_WORDS})\b | \b[aAI](?=\ [\w\\]) )"
    r"""    (?:['’]\w+)? (?:\ ?\^\ ?\{?\d\}?)?          # a word, with the exponent that a unit may have
        | ['’]s\b | [^\x00-\u02af\u0370-\u03ff]             # any script but Latin and Greek
        | ["?\#] | \.(?!\d) | :(?=\ ?[^\d\ ]|$) | (?<![\d\ ]):
        | \((?=or\b|[^()]*(?<!\\)\b[a-z]{3,}\b)             # a remark in brackets
        | [,;] | (?<=\d)\ (?=\d+(?![\d/])|\([\d./%]+\)|-\d)  # between the values of a list
    ) | (?P<open> [({\[] ) | (?P<close> [)}\]] ) | .""",
    re.S | re.X,
)
_REASON = re.compile(r"\b(?:because|since|which|as)\b|因为|(?<= )\((?!or\b|maybe\b)(?=[^()]*[a-z]{2,} )", re.I)
_OR = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b|或", re.I)
_JOINER = re.compile(r"\W*(?:\w+\b)?(?:\W*(?:and|to|out of|和))?\W*")
_DENIED = re.compile(
    r"(?:\b(?:not|than|at least|at most|over|under|between)|n['’]t|不是)\W*(?:(?:be|equal to)\W*)?$", re.I
)
_RELATION = re.compile(r"(?<![<>!])=|\\approx")
_PLAIN_NUMBER = re.compile(
    r"([-+]?)(?:(\d+) ?(?= \d+/|\\frac))? ?"  # the sign, and a mixed number's whole part
    r"(?:(\d*\.?\d+(?:[eE][-+]?\d{1,3})?)(?: ?/ ?(\d+))?|\\frac\{(-?\d+)\}\{(\d+)\})"
)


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


class _Mention(NamedTuple):
    value: Value
    start: int
    end: int  # after its unit


def stated_values(text: str) -> list[Value]:
    """Return the value that a phrase states, with any that are listed or offered beside it.

    In prose that is the first value after the last "is" or "=", so "the area of the 3 squares is 12 cm²" states 12.
    """
    text = _FUNCTIONS.sub(r"\\", with_digits(plain(text)))
    mentions = _without_explanation(text, list(_mentions(text)))
    ends = [0, *(mention.end for mention in mentions)]
    after_words = [(mention.value, text[end : mention.start]) for mention, end in zip(mentions, ends, strict=False)]
    if not (claims := [(value, words) for value, words in after_words if not _DENIED.search(words[-40:])]):
        return []
    stated = [n for n, (value, words) in enumerate(claims) if COPULA.search(words) or _RELATION.search(value.latex)]
    first = last = stated[-1] if stated else 0
    while first and _joins(claims[first][1]):
        first -= 1
    while last + 1 < len(claims) and _joins(claims[last + 1][1]):
        last += 1
    return [value for value, _ in claims[first : last + 1]]


def is_only_values(text: str) -> bool:
    """Return whether the text consists of numbers or expressions, with no words but their units."""
    text = _FUNCTIONS.sub(r"\\", plain(text))
    mentions = list(_mentions(text))
    bounds = zip([0, *(each.end for each in mentions)], [*(each.start for each in mentions), None], strict=True)
    return bool(mentions) and not any(re.search(r"\b(?!(?:or|and)\b)\w", text[start:end]) for start, end in bounds)


def _without_explanation(text: str, mentions: list[_Mention]) -> list[_Mention]:
    """Drop the values after "because" or the like, where a value has been stated before it."""
    opening = text[: mentions[0].start].strip() if mentions else None
    if opening is None or (opening and not COPULA.search(opening)):
        return mentions
    if not (reason := _REASON.search(text, mentions[0].end)) or _OR.search(text, reason.end()):
        return mentions
    before = [mention for mention in mentions if mention.start < reason.start()]
    return (
        mentions if reason[0].lower() == "which" and len(before) > 1 else before
    )  # in a working, it leads to the result


def _joins(words: str) -> bool:
    """Return whether the words between two values make them a list, a range or a hedge."""
    return bool(_OR.search(words) or (len(words) < 40 and _JOINER.fullmatch(words) and not COPULA.search(words)))


def _mentions(text: str) -> Iterator[_Mention]:
    """Yield each run of mathematics between the words. Nothing inside brackets ends a run."""
    start = position = depth = 0
    while position <= len(text):
        token = _TOKEN.match(text, position)
        kind, end = (token.lastgroup, token.end()) if token else (None, position + 1)
        follows_value = not depth and re.search(r"[\d})]$|\\pi ?$", text[max(start, position - 4) : position])
        unit = _UNIT.match(text, position) if follows_value else None
        unit_end = _UNIT_END.match(text, unit.end()) if unit else None
        if unit_end or not token or (kind == "prose" and not depth):
            latex, end = _balanced(text[start:position]), unit_end.end() if unit_end else end
            if re.search(r"\d|\\[a-zA-Z]|[a-z] ?[-+*/^] ?[a-z]\b", latex):
                value = Value(latex, unit.lastindex if unit and unit_end else None)
                yield _Mention(value, start, end if unit_end else position)
            start = end
        elif kind == "open" or (depth and text[position] == "("):
            depth += 1
        elif kind == "close":
            depth = max(0, depth - 1)
        position = end


def _balanced(latex: str) -> str:
    """Strip what a value has picked up from the prose around it."""
    latex = latex.replace("°", "").rstrip(" (=-*").lstrip(" )*")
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
