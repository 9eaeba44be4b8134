"""Extract the final answers from a reply, and parse the numbers in them."""

import re
import unicodedata
from fractions import Fraction

_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.S | re.I)
_BOXED = re.compile(r"\\boxed\s*\{")
_ANSWER_PREFIX = re.compile(r"\banswer\s*(?:is\b\s*:?|:)|答案\s*(?:[是为]\s*:?|:)|^####(?!#)", re.I | re.M)
_REASON = re.compile(r"\b(?:because|since)\b|因为", re.I)

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_TEENS = "sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate(f"{_SMALL} {_TEENS}".split())}
_WORDS |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_WORDS |= {char: n for n, char in enumerate("零一二三四五六七八九")} | {"两": 2}
_SCALES = {"hundred": 100, "thousand": 1000, "十": 10, "百": 100, "千": 1000}
_UNIT = "|".join(_SMALL.split()[1:10])
_UNDER_100 = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[ -](?:{_UNIT}))?|{f'{_SMALL} {_TEENS}'.replace(' ', '|')})\b"
_NUMBER = re.compile(
    r"(?P<digits>(?:(?<![a-z0-9)])-)?(?<![a-z0-9.])"
    r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:e[+-]?\d{1,3}(?!\d))?)(?:\s*/\s*(?P<under>[1-9]\d*))?"
    rf"|(?P<minus>\b(?:minus|negative) |负)?"
    rf"(?P<words>\b{_UNDER_100}(?: (?:hundred|thousand)\b(?:(?: and)? {_UNDER_100})?)*|[零一二两三四五六七八九十百千]+)"
)
_NOT_A_COUNT = re.compile(r"\b(?:the|this|that|which|each|no|any) one\b|一[共些样下起定般]")
MAX_DIGITS = 1000


def final_answers(reply: str) -> list[str]:
    """Return every answer that the reply marks as final, or else the whole reply. Text in <think> is ignored.

    Rewards check all of the answers, so a reply gains nothing by giving several.
    """
    text = unicodedata.normalize("NFC", reply).rpartition("</think>")[2].partition("<think>")[0].replace("：", ":")
    tagged = _TAGGED.findall(text)
    if marked := [inner for part in tagged for inner in _boxed(part) or [part]] + _boxed(_TAGGED.sub("", text)):
        return [answer.strip() for answer in marked]
    prefixed = [_REASON.split(part)[0].strip() for part in _ANSWER_PREFIX.split(text)[1:]]
    return list(filter(None, prefixed)) or [text.strip()]


def _boxed(text: str) -> list[str]:
    found, end = [], 0
    while opening := _BOXED.search(text, end):
        depth, end = 1, opening.end()
        while depth and end < len(text):
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            end += 1
        if not depth:
            found.append(text[opening.end() : end - 1])
    return found


def fold(text: str) -> str:
    """Normalize case, character width and whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("−", "-").split())


def numbers(text: str) -> list[Fraction]:
    """Return the numbers in a text, whether written in digits or in English or Chinese words."""
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", _NOT_A_COUNT.sub(" ", fold(text)))
    found = []
    for match in _NUMBER.finditer(text):
        if match["words"]:
            found.append(Fraction(_from_words(match["words"]) * (-1 if match["minus"] else 1)))
        elif len(match[0]) <= MAX_DIGITS:
            found.append(Fraction(match["digits"].replace(",", "")) / int(match["under"] or 1))
    return found


def _from_words(words: str) -> int:
    total = current = 0
    for word in re.findall(r"[a-z]+|[^\sa-z-]", words):
        if word == "hundred":
            current *= 100
        elif word in _SCALES:
            total, current = total + (current or 1) * _SCALES[word], 0
        elif word != "and":
            current += _WORDS[word]
    return total + current
