"""The first step of scoring finds a reply's final answer. It never sees the ground truth."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reelrl.types import Episode, Medium

_THINK = r"<(?:seed:)?think(?:ing)?>|◁think▷|\[THINK\]"
_END_THINK = r"</(?:seed:)?think(?:ing)?>|◁/think▷|\[/THINK\]"
_TAGGED = re.compile(r"(?:<answer>|<\|begin_of_box\|>)((?:(?!<answer>).)*?)(?:</answer>|<\|end_of_box\|>)", re.S | re.I)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_OPEN_MARK = re.compile(rf"<answer>|<\|begin_of_box\|>|{_BOX.pattern}", re.I)
_STATEMENT = re.compile(
    r"\b(?:answer|(?:correct|right|best) (?:option|choice))"
    r"(?: (?:to|for|from|among) [^.:\n]{1,40}?| choice| option| letter)?"
    r"[*_]*(?: +(?:is|(?:would|should|must|will) be)\b[*_]*:?| *:|(?=\n)(?<![a-z] answer))[*_]*(?=\s|$|(?<=:))"
    r"|答案(?:应该?)?[*_]*\s*(?:[是为选]\s*:?|:)|故选:?"
    r"|^####(?![#]| *(?:\d+\. |\w+ \d|\S+ \S+ \S|[^\n]*:))",  # GSM8K's mark, and not a Markdown heading
    re.I | re.M,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:St|Mr|Dr|sq)\.)\s+|(?<=[.!?][*_]{2})\s+|(?<=。)|\n")
_LIST_MARK = re.compile(r"^[ \t]*(?:\d{1,2}\.|[*•#>]+|-) +(?=\S)", re.M)
_CONCLUSION = re.compile(r"\W*(?:(?:therefore|so|thus|hence|in (?:conclusion|summary)|finally)\b|因此|所以|故)", re.I)
_ALTERNATIVE = re.compile(
    r"\W*(?:(?:or|alternatively|maybe|perhaps|possibly"
    r"|(?:but )?(?:it|that|this) (?:could|might|may) (?:also )?be)\b|或)",
    re.I,
)
_OR_BEFORE = re.compile(r"(?:^|[A-Za-z]{2} |[:\n] *)(\S+),? +or[\s$\\(\[*]*$")
COPULA = re.compile(r"\b(?:is|are|was|were|be|equals?|equal to|get|gives?)\b|:(?!\d)|[是为]|等于", re.I)
_STATES = re.compile(f"{COPULA.pattern}|=", re.I)
BARE_WORDS = 3  # a sentence with fewer words is taken for an answer and nothing else


@dataclass(frozen=True)
class Turn:
    """A Turn is one of the model's replies, with the text that it was answered with, if the episode went on."""

    reply: str
    observation: str | None = None
    starts_in_thinking: bool = False  # the chat template had opened a think block
    is_truncated: bool = False


@dataclass(frozen=True)
class Response:
    """A Response is the model's last turn, with what scoring has to know about it."""

    text: str
    starts_in_thinking: bool = False  # the prompt ended in an open think block
    is_truncated: bool = False
    transcript: str | None = None  # of the whole episode, observations included, if that is more than `text`
    raw_transcript: str | None = None  # the same with its special tokens, where they are known
    turns: tuple[Turn, ...] = ()  # empty if `text` is the only one
    episode: Episode | None = None  # without a reward; it has no completions where no model ran
    token_ids: tuple[int, ...] | None = None  # of a recorded reply, if its file has them
    media: tuple[dict[str, Any], ...] = ()  # the descriptions of the prompt's media
    pixels: tuple[Medium, ...] = ()  # the prompt's media and then the observations', if `Scorer.needs_media`

    @classmethod
    def of(cls, reply: str | Turn) -> "Response":
        """Return the response of a single turn. Plain text counts as a finished reply that opens its own thinking."""
        return cls(reply) if isinstance(reply, str) else cls(reply.reply, reply.starts_in_thinking, reply.is_truncated)


class NoAnswer(Exception):
    """The reply gives no answer. The message says why."""


def ends_in_thinking(text: str, starts_in_thinking: bool = False) -> bool:
    """Return whether a think block is open at the end of the text."""
    *closed, rest = re.split(_END_THINK, text)
    return bool(re.search(_THINK, rest)) or (starts_in_thinking and not closed)


def prompt_opens_thinking(prompt_end: str) -> bool:
    """Return whether a rendered prompt ends in an opening tag, and not merely mentions one."""
    return bool(re.search(rf"(?:{_THINK})\s*$", prompt_end))


def find_answers(response: Response, has_value: Callable[[str], bool] | None = None) -> list[str]:
    """Return what the reply offers as its final answer, or raise NoAnswer. All that is returned has to be right.

    Answer tags and boxes come first, then statements such as "the answer is", and then the reply's conclusion.
    `has_value` tells whether a sentence holds the kind of value that was asked for. Without it, the answer is free
    text, and a reply that marks none is taken whole.
    """
    text = without_thinking(response)
    spans = marked_spans(text)
    if response.is_truncated and _OPEN_MARK.search(text, spans[-1][2] if spans else 0):
        raise NoAnswer("it was cut off inside its answer")
    if spans:
        answers = [answer for answer, _, _ in spans] + _offered_beside_marks(text, spans, has_value)
    else:
        answers = _stated(text, has_value, response.is_truncated) or _unmarked(text, has_value, response.is_truncated)
    if not (answers := list(dict.fromkeys(filter(None, map(str.strip, answers))))):
        raise NoAnswer("its answer is empty" if spans or not text.strip() else "it states no value of the right kind")
    return answers


def final_answer(text: str) -> str:
    """Return the last answer that a finished text marks, or else the text itself."""
    try:
        return find_answers(Response(text))[-1]
    except NoAnswer:
        return text.strip()


def without_thinking(response: Response) -> str:
    """Return what follows the thinking, or raise NoAnswer if that never ends."""
    if ends_in_thinking(response.text, response.starts_in_thinking):
        raise NoAnswer("it was cut off while thinking" if response.is_truncated else "it never stopped thinking")
    return unicodedata.normalize("NFC", re.split(_END_THINK, response.text)[-1]).replace("：", ":").replace("\r", "")


def marked_spans(text: str) -> list[tuple[str, int, int]]:
    """Return (content, start, end) for each pair of answer tags and each box. A box inside tags is their content."""
    boxes, end = [], 0
    while opening := _BOX.search(text, end):
        depth, end = 1, len(text)
        for brace in re.compile(r"\\.|[{}]").finditer(text, opening.end()):
            if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
                boxes.append((text[opening.end() : brace.start()], opening.start(), end := brace.end()))
                break
    tags = [(tag[1], *tag.span()) for tag in _TAGGED.finditer(text)]
    tags = [tag for tag in tags if not any(tag[1] <= start < tag[2] for _, start, _ in boxes)]
    return sorted(boxes + tags, key=lambda span: span[1])


def _offered_beside_marks(
    text: str, spans: list[tuple[str, int, int]], has_value: Callable[[str], bool] | None
) -> list[str]:
    """Return the hedges around a marked answer: `6 or \\boxed{7}`, `\\boxed{7}. Or 8`, and later statements."""
    (_, start, _), after = spans[0], re.sub("</answer>", "", text[spans[-1][2] :], flags=re.I)
    before = [match[1]] if (match := _OR_BEFORE.search(text[max(0, start - 80) : start])) else []
    hedges = [*before, *_alternatives(_sentences(after))]
    return [*filter(has_value, hedges), *(_stated(after, has_value, False) if has_value else [])]


def _stated(text: str, has_value: Callable[[str], bool] | None, is_truncated: bool) -> list[str]:
    """Return what follows each "the answer is", to the end of its sentence. Free text goes to the end of its line."""
    answers, parts = list[str](), _STATEMENT.split(text)[1:]
    for number, part in enumerate(parts, 1):
        first, *later = (_sentences(part) if has_value else list(filter(str.strip, part.split("\n")))) or [""]
        if is_truncated and number == len(parts) and not later and not re.search(r"[\n。]|(?<!\d)[.!]|\.\s", part):
            raise NoAnswer("it was cut off inside its answer")
        listed = _leading_bare(later) if _is_bare(first) and has_value else []
        answers += filter(has_value, [first, *listed, *_alternatives(later)])
    return answers


def _unmarked(text: str, has_value: Callable[[str], bool] | None, is_truncated: bool) -> list[str]:
    """Return the sentence that concludes the reply. One that was cut off has none, so all its values have to agree."""
    if not has_value:
        return [text]
    sentences = _sentences(text)
    valued = [number for number, sentence in enumerate(sentences) if has_value(sentence)]
    if is_truncated or len(valued) < 2:
        return [sentences[number] for number in valued]
    opening = list(filter(has_value, _leading_bare(sentences)))
    concluding = [n for n in valued if _CONCLUSION.match(sentences[n])]
    stating = [n for n in valued if any(map(has_value, _STATES.split(sentences[n], maxsplit=1)[1:]))]
    if opening and not concluding:
        return [*opening, *filter(has_value, _alternatives(sentences))]
    own = [n for n in valued if not _ALTERNATIVE.match(sentences[n])] or valued
    last = own[-1] if _is_bare(sentences[own[-1]]) else ([n for n in own if n in concluding + stating] or own)[-1]
    listed = _leading_bare(sentences[last::-1])
    return [*opening, sentences[last], *filter(has_value, [*listed, *_alternatives(sentences[last + 1 :])])]


def _sentences(text: str) -> list[str]:
    parts = _SENTENCE_END.split(_LIST_MARK.sub("", text) if "\n" in text.strip() else text)
    return [part.strip() for part in parts if re.search(r"\w", part)]


def _alternatives(sentences: list[str]) -> list[str]:
    """Return the sentences that offer another answer. One with an equation in it shows another way to the first."""
    return [sentence for sentence in sentences if _ALTERNATIVE.match(sentence) and "=" not in sentence]


def _is_bare(sentence: str) -> bool:
    """Return whether a sentence is little more than a value: no equation, no heading, and hardly any words."""
    words = re.findall(r"(?<![\\\w])[^\W\d_]{2,}", sentence)
    is_short = len(words) < BARE_WORDS and sum(map(len, words)) <= 20 and len(sentence) <= 80
    return is_short and not re.search(r"=|:(?!\d)|\bstep \d", sentence, re.I)


def _leading_bare(sentences: list[str]) -> list[str]:
    return sentences[: next((n for n, sentence in enumerate(sentences) if not _is_bare(sentence)), len(sentences))]
