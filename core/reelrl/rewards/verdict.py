"""Read the verdict in a judge's reply. What is not plainly right or plainly wrong is an error."""

import re

_LABEL = r"(?:final )?(?:verdict|judge?ment|grade|score|result|answer|assessment|evaluation|conclusion)\W+(?:is )?"
_SHORT = r"(yes|true|no|false|wrong|1(?:\.0+)?|0(?:\.\d+)?)"
_SHORT_VERDICT = re.compile(rf"(?:\A[^\w-]*|(?:\A|\n)\W*{_LABEL}(?<!-)){_SHORT}[^\w?%]*\Z", re.I)
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0, "wrong": 0.0}
_LAST_LINE = re.compile(rf"\W*(?:{_LABEL})?\W*(?:not |in)?correct[^\w?]*", re.I)
_VERDICT_WORD = re.compile(r"\b(in|non-?)?correct\b", re.I)
_NAMES_ANSWER = re.compile(r"correct answer:", re.I)
_QUOTED_SUBJECT = re.compile(r""" (?:"[^"\n]*"|“[^”\n]*”|'[^'\n]*'|\([^)\n]*\))(?= is| was)""")
_CLAUSE_START = re.compile(
    r"[,;:(–—]|\s-\s|\b(?:so|thus|hence|therefore|but|and)\b(?=,? (?:the|it|this|is|i)\b)|\b(?:making|which)\b", re.I
)
_NOT = r"(?:\bnot|n't|\bnever|\bcannot|\bfar from)"
_FILLER = (
    r"(?:be|considered|quite|exactly|fully|entirely|completely|factually|indeed|also|still|therefore|thus|the|an?)"
)
# The words of a verdict's clause that come before the verdict. Any others may hedge it, or be about something else.
_LEAD_IN = re.compile(
    r"\W*(?:(?:so|thus|hence|therefore) )?"
    r"(?P<subject>(?:(?:the|this|that|it|my|given|final|candidate|model|predicted|prediction|verdict)(?:'s)? ?)*"
    r"(?:(?:answer|response|reply)(?: (?:of )?(?!is)\w\S*)? ?)?)"
    rf"(?P<verb>(?:is|was|'s|can)\b ?|is(?=n't))?(?P<negation>{_NOT} )?(?:{_FILLER} )*\W*",
    re.I,
)
_GRADES_AS = re.compile(r"\b(?:(?:answer|candidate|response|it|this) is|as|it|say)\W+\Z", re.I)
_NEGATION = re.compile(rf"{_NOT}\b|\b(?:no|none|nothing|neither|nor|hardly)\b", re.I)
_DOUBT = re.compile(
    rf"\b(?:if|unless|whether|maybe|perhaps|possibly|doubt\w*|unsure|unclear)\b|\?"
    rf"|{_NOT} (?:\w+ )?(?:think|believe|say|agree|sure|certain|tell|true)\b",
    re.I,
)
_RESERVATION = re.compile(r"\b(?:but|however|except|only|partly|partially|wrong)\b|^\W*(?:no|not|false|0)\W*$", re.I)


def read_verdict(reply: str) -> float:
    """Return 1 for CORRECT or yes, 0 for INCORRECT or no, or the number from 0 to 1 that the judge gives.

    A verdict that has the last line to itself wins, and then those in upper case. A reply that is unclear, or whose
    verdicts of the same rank differ, raises ValueError.
    """
    final = reply.rpartition("</think>")[2]
    text = re.sub(r"</?\w+>|[*`]", "", final.replace("’", "'").replace("_", " ")).strip()
    words = [word for word in _VERDICT_WORD.finditer(text) if not _is_mention(text, word)]
    upper_case = [word for word in words if word[0].isupper()]
    found: set[float | None]
    if short := _SHORT_VERDICT.search(text):
        found = {_WORDS[short[1].lower()] if short[1].isalpha() else float(short[1])}
        found |= {_verdict(text, word) for word in upper_case}
    else:
        deciding = words[-1:] if _LAST_LINE.fullmatch(text.rpartition("\n")[2]) else upper_case or words
        found = {_verdict(text, word) for word in deciding}
    if "<think>" in final or len(found) != 1 or (verdict := found.pop()) is None:
        raise ValueError(f"the judge said neither CORRECT nor INCORRECT: {reply[-80:]!r}")
    return verdict


def _is_mention(text: str, word: re.Match[str]) -> bool:
    """Return whether the word only describes a noun, as in "the correct option is B" and "Correct answer: B"."""
    has_article = text[: word.start()].lower().endswith(("the ", " a "))
    return bool(_NAMES_ANSWER.match(text, word.start())) or (has_article and _verdict(text, word) is None)


def _verdict(text: str, word: re.Match[str]) -> float | None:
    """Return what one "correct" or "incorrect" says of the answer, or None if that is hedged or unclear."""
    before, after = text[: word.start()], text[word.end() :]
    if re.search(rf"{_NOT}(?: {_FILLER})* *\n\s*\Z", before, re.I):  # the line may have been wrapped
        return None
    sentence = re.split(r"[.!?]\s|\n", _QUOTED_SUBJECT.sub("", before))[-1]
    clause, rest = _CLAUSE_START.split(sentence)[-1], re.split(r"(?<=[.!?])\s|\n", after)[0]
    ends_clause = re.match(r"(?: answer)?(?:\s*(?:[^\w\s/]|$)| (?:because|since|as|and)\b)", rest, re.I)
    if not ends_clause or _DOUBT.search(sentence + rest):
        return None
    if not (lead_in := _LEAD_IN.fullmatch(clause)):
        if not (word[0].isupper() and _GRADES_AS.search(clause)) or _NEGATION.search(clause):
            return None
    elif not (lead_in["verb"] or lead_in["negation"]) and _interrupts_negation(sentence.removesuffix(clause)):
        return None
    if lead_in and lead_in["negation"]:
        return None if word[1] else 0.0
    if word[1]:
        return 0.0
    return None if _RESERVATION.search(rest) or _RESERVATION.fullmatch(after) else 1.0


def _interrupts_negation(earlier: str) -> bool:
    """Return whether a bare verdict may end an earlier clause, as in "it is not, strictly speaking, correct"."""
    return bool(re.search(rf"{_NOT}\W*\Z", earlier, re.I) or (_NEGATION.search(earlier) and not earlier.endswith(":")))
