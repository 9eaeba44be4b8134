"""Read the verdict in a judge's reply. A reply counts as 1 only if it says so plainly."""

import re

_LABEL = r"(?:final )?(?:verdict|judge?ment|grade|score|result|answer|assessment|evaluation|conclusion)\W+(?:is )?"
_SHORT = r"(yes|true|no|false|1(?:\.0+)?|0(?:\.\d+)?)"
_SHORT_VERDICT = re.compile(rf"(?:\A[^\w-]*|(?:\A|\n)\W*{_LABEL}(?<!-)){_SHORT}[^\w?%]*\Z")
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_SUBJECT = r"(?:(?:the|this|that|it|candidate(?:'s)?|model(?:'s)?|given|final|answer|response|reply) ?)+"
_ADVERB = r"(?:(?:therefore|thus|indeed|also|fully|entirely|completely|factually) )"
_AFFIRMS = re.compile(
    rf"\W*(?:(?:yes|so|thus|therefore|hence|overall)\W+)?(?:{_LABEL}|{_SUBJECT}(?:is|'s) {_ADVERB}*)?\W*correct"
    r"(?:[^\w?]*|(?:,? (?:because|since|as)|\s*[:,(–—-])(?P<reason>[^?]*))"
)
_NEGATION = re.compile(
    r"\b(?:not|no|never|neither|nor|cannot|hardly|false|wrong|far from)\b|n't\b|\b(?:non|un)-?correct"
)
_DOUBT = re.compile(r"\b(?:but|if|unless|except|only|partly|partially|maybe)\b|^\W*0\W*$")
_MENTION = re.compile(r"\b(?:the|a) correct (?=\w)")  # as in "the correct answer is a heron"


def read_verdict(reply: str) -> float:
    """Return 1 for CORRECT or yes, 0 for INCORRECT or no, or the number from 0 to 1 that the judge gives.

    A reply that is unclear, or that says both, raises ValueError.
    """
    final = reply.rpartition("</think>")[2].lower()
    text = re.sub(r"</?\w+>|[*`]", "", final.replace("’", "'").replace("_", " ")).strip()
    verdicts = {verdict for sentence in re.findall(r"[^.!?\n]+\??", text) for verdict in _verdicts(sentence.strip())}
    if short := _SHORT_VERDICT.search(text):
        verdicts.add(_WORDS[short[1]] if short[1] in _WORDS else float(short[1]))
    if "<think>" in final or len(verdicts) != 1 or (verdict := verdicts.pop()) is None:
        raise ValueError(f"the judge said neither CORRECT nor INCORRECT: {reply[-80:]!r}")
    return verdict


def _verdicts(sentence: str) -> list[float | None]:
    """Return the sentence's verdict, if it has one. None stands for one that is hedged or can't be understood."""
    is_negated = bool(_NEGATION.search(sentence))
    if re.search(r"\bincorrect\b", sentence):
        is_plain = not re.search(r"(?:\bnot|n't) (?:\w+ )?incorrect|\bcorrect (?:or|nor)\b|\?", sentence)
        return [0.0 if is_plain else None]
    if not re.search(r"correct\b", sentence if is_negated else _MENTION.sub("", sentence)):
        return [0.0] if is_negated and len(sentence.split()) <= 2 else []
    if is_negated:
        return [0.0 if _NEGATION.search(sentence[: sentence.rindex("correct") + len("correct")]) else None]
    affirmed = _AFFIRMS.fullmatch(sentence)
    return [1.0 if affirmed and not _DOUBT.search(affirmed["reason"] or "") else None]
