"""Rewrite Markdown, LaTeX decoration, Unicode symbols and number words into one plain notation."""

import re
import unicodedata

_GROUPED_DIGITS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_SYMBOLS = {"π": r"\pi ", "×": r"\times ", "·": r"\cdot ", "÷": r"\div ", "≈": r"\approx ", "∞": r"\infty "}
_SYMBOLS |= {"±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "−": "-", "–": "-", "⁄": "/", "、": ", "}
_STYLE = r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf|tt)|mbox|operatorname|boldsymbol|bm|underline|boxed)"
# Each pattern is replaced in turn. None of them changes a value.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"\*\*|__|`|(?<![\w)}])[*_](?=[^\s*])", ""),  # Markdown's emphasis, and not a product or a subscript
        (r"(?<=\S)[*_](?![\w({\\]| [\d(\\])", ""),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,)\s*(?=\d{3}(?!\d))", ""),
        (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree", "°"),
        (r"\\?[$€£¥]|\\(?:left|right|displaystyle|bf|rm|[bB]igg?[lr]?)(?![a-zA-Z])|\\!", ""),
        (r"(?<!\\)\\[()\[\],;: ]|\\q?quad|~", " "),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\sqrt ?(\d)(?!\d)", r"\\sqrt{\1}"),
        (r"\\%", "%"),
        (r"√\s*(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|[a-z]))", r"\\sqrt{\1\2\3}"),
        (r"(?<![\\a-zA-Z])sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
    ]
]

_SMALL = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
]
_SMALL += ["sixteen", "seventeen", "eighteen", "nineteen"]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_NUMBERS = {word: n for n, word in enumerate(_SMALL)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_NUMBERS |= {char: n for n, char in enumerate("零一二三四五六七八九")} | {"两": 2}
_SCALES = {"hundred": 100, "thousand": 1000, "十": 10, "百": 100, "千": 1000}
_UNDER_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_SMALL[1:10])}))?|{'|'.join(_SMALL)})\b"
_IN_WORDS = re.compile(
    r"\b(?:the|this|that|which|each|no|any) one\b|\bone of\b|一[共些样下起定般]"  # these count nothing
    rf"|(?P<words>\b{_UNDER_100}(?: (?:hundred|thousand)\b(?:(?: and)? {_UNDER_100})?)*"
    r"|(?<!\d)[零一二两三四五六七八九十百千]+(?![角边]))",
    re.I,
)
_ORDINALS = ["half", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"]
_PARTS = {word: parts for parts, word in enumerate(_ORDINALS, 2)} | {"halve": 2, "quarter": 4}
_FACTORS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_FACTORS |= {"万": 10**4, "亿": 10**8}
_OPERATIONS = {word: rf"\times {factor}" for word, factor in _FACTORS.items()} | {"squared": "^2", "cubed": "^3"}
_OPERATIONS |= {word + s: f"/{parts}" for word, parts in _PARTS.items() for s in ("", "s") if word + s != "quarters"}
_OPERATIONS |= {"factorial": "!", "and a half": "+1/2", "percent": "%"}
_OPERATION = re.compile(rf"(?<=\d)[ -]*({'|'.join(_OPERATIONS)})(?![a-z])")


def plain(text: str) -> str:
    """Remove what only decorates a text. Its mathematics stays LaTeX, without the delimiters."""
    # NFKC alone would turn 5² into 52, and 1½ into 11/2.
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", re.sub("(?=[¼-¾⅐-⅞])", " ", text.replace("º", "°")))
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SYMBOLS))
    for _ in range(4):  # styles may be nested
        text = re.sub(rf"{_STYLE}\s*\{{((?:[^{{}}]|\{{[^{{}}]*\}})*)\}}", r" \1 ", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return " ".join(_GROUPED_DIGITS.sub(lambda match: match[0].replace(",", ""), text).split())


def with_digits(text: str) -> str:
    """Write English and Chinese number words as digits, and words such as "million" as what they do to a number."""
    text = _IN_WORDS.sub(lambda match: str(_from_words(match["words"])) if match["words"] else match[0], text)
    text = re.sub(r"(?:\bnegative |(?<!\d )\bminus |负)(?=\d)", "-", text, flags=re.I)
    return _OPERATION.sub(lambda match: _OPERATIONS[match[1]], text)


def _from_words(words: str) -> int:
    total = current = 0
    for word in re.findall(r"[a-z]+|[^\sa-z-]", words.lower()):
        if word == "hundred":
            current *= 100
        elif word in _SCALES:
            total, current = total + (current or 1) * _SCALES[word], 0
        elif word != "and":
            current += _NUMBERS[word]
    return total + current
