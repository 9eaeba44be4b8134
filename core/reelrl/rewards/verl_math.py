"""Normalise mathematical answers as verl's scorers do, so that equal answers become equal text.

These are the rules of the MATH data set (Hendrycks et al., arXiv 2103.03874) and of Minerva (Lewkowycz et al., arXiv
2206.14858, appendix D). Their quirks are kept, because a converted script has to get verl's scores. The `math` reward
is the better grader.
"""

import re
from collections.abc import Iterable

_INTEGER = r"(0|-?[1-9][0-9]*)"
_MATH_EDITS = (
    *(("\n", ""), (r"\!", ""), ("\\\\", "\\"), ("tfrac", "frac"), ("dfrac", "frac")),
    *((mark, "") for mark in (r"\left", r"\right", r"^{\circ}", r"^\circ", r"\$")),
)
_MINERVA_WORDS = (
    r"square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents degrees cm gm "
    "pounds meters meals edges students childrentickets multiples"
)
_MINERVA_MARKS = (
    *(r"\text{s}", r"\text{.}", "\\text{\ns}", r"\text{}^2", r"\text{}^3", "\\text{\n}", r"\text{}", r"\mathrm{th}"),
    *(r"^\circ", r"^{\circ}", r"\;", r",\!", "{,}", '"', r"\dots"),
)
_MINERVA_EDITS = (
    *(("an ", ""), ("a ", ""), (".$", "$"), (r"\$", ""), (r"\ ", ""), (" ", ""), ("mbox", "text")),
    *((r",\text{and}", ","), (r"\text{and}", ","), (r"\text{m}", r"\text{}")),
    *((removed, "") for removed in (*_MINERVA_WORDS.split(), *_MINERVA_MARKS)),
)
_MINERVA_PATTERNS = (
    (r".*?\$(.*?)\$.*", r"$\1$"),
    *((rf"\\{command}\{{(.*?)\}}", r"\1") for command in ("text", "textbf", "overline")),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"\$", ""),
)


def last_boxed(text: str, command: str) -> str | None:
    """Return the content of the `\\boxed{}` at the last place where `command` occurs, if there is a whole one there."""
    start, depth = text.rfind(command), 0
    if start < 0 or not text.startswith(r"\boxed{", start):
        return None
    for brace in re.compile("[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return text[start + len(r"\boxed{") : brace.start()]
    return None


def math_form(answer: str) -> str | None:
    """Return the answer in the MATH data set's normal form, or None where its rules break down."""
    text, *units = _edited(answer, _MATH_EDITS).split(r"\text{ ")
    text = re.sub(r"\A\.", "0.", _edited(text, ((r"\\%", ""), (r"\%", ""), (" .", " 0."), ("{.", "{0."))))
    text = re.sub(r"\A[^=]{0,2}=(?=[^=]*\Z)", "", text)  # a short left side, as in "x = 3"
    if len(units) > 1 or re.search(r"\\sqrt(?:\\sqrt|\Z)", text):
        return None
    if (braced := _braced_fractions(re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", ""))) is None:
        return None
    return re.sub(rf"\A{_INTEGER}/{_INTEGER}\Z", r"\\frac{\1}{\2}", "1/2" if braced == "0.5" else braced)


def _braced_fractions(text: str) -> str | None:
    """Write `\\frac12` and `\\frac1{2}` as `\\frac{1}{2}`."""
    head, *tails = text.split(r"\frac")
    if short := [tail for tail in tails if len(tail) < 2 and tail != "{"]:
        return text if short[0] else None
    tails = [re.sub(r"\A([^{])(?:([^{])|(?=\{))", _in_braces, tail) for tail in tails]
    return r"\frac".join([head, *tails])


def _in_braces(digits: re.Match[str]) -> str:
    return "".join(f"{{{digit}}}" for digit in digits.groups() if digit)


def minerva_form(answer: str) -> str:
    """Return the answer in Minerva's normal form."""
    text = _edited(answer.rpartition("=")[2], _MINERVA_EDITS)
    for pattern, replacement in _MINERVA_PATTERNS:
        text = re.sub(pattern, replacement, text)
    return (digits if (digits := text.replace(",", "")).isdigit() else text).strip()


def _edited(text: str, edits: Iterable[tuple[str, str]]) -> str:
    """Make the replacements one after another. Their order matters, since one may bring about the next one's text."""
    for old, new in edits:
        text = text.replace(old, new)
    return text
