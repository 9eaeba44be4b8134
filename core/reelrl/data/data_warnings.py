"""Detect rows that load, but are probably not read as their author intended. These warnings never stop a run."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from reelrl.data.columns import normalize_name
from reelrl.data.tasks import task_folder
from reelrl.data.turns import turn_warnings
from reelrl.data.values import LOST_BACKSLASH, parse_structured
from reelrl.types import Question

_MEDIUM = r"(?:image|img|picture|photo|video|audio)"
_MARKER = re.compile(
    rf"<{_MEDIUM}(?:[\s_-]*(?:\d+|placeholder|(?:soft_)?token|here|pad|context|start))?\s*/?>|<start_of_{_MEDIUM}>"
    rf"|<{_MEDIUM}(?=\s[^<>]{{0,200}}src=)|<\|\w*(?:{_MEDIUM}|vision|media)\w*\|>"
    rf"|(?<![\w\]])\[{_MEDIUM}[\s_-]*\d*\]|(?<![\w}}])\{{\{{?{_MEDIUM}_?\d*\}}\}}?"
    rf"|&lt;{_MEDIUM}&gt;|!\[(?=[^\]]{{0,200}}\]\()",
    re.IGNORECASE,
)
_MARKER_NAMES = {"![": "![...](...)"}
_CHOICE_LIST = re.compile(
    r"(?:(?:answer|question|mcq?|multi|multiple|all)_?)?(?:option|choice|candidate|distractor|alternative|ending)s?"
    r"(?:_?(?:list|texts?))?|(?:candidate|possible)_answers"
)
_ONE_CHOICE = re.compile(r"(?:(?:option|opt|op|choice|answer|ans|ending|distractor)_?|a(?=\d))?[a-j\d]")
_CHOICE_LABEL = re.compile(r"(?:^|\s)\(?[A-J][.):]\s*|[|;\n]|,\s")
_LETTER_OR_INDEX = re.compile(r"\(?[A-Ja-j][.)]?|\d")
_ASKS_FOR_A_CHOICE = re.compile(r"\b(?:of the following|of these|the options|the choices|which option)\b", re.I)
_QUESTIONS = ("question", "query", "problem")
_CONTEXT = re.compile(
    r"(?:hint|context|passage|paragraph|article|document|story|background|premise|table|caption|subtitle|transcript"
    r"|instruction|input|text|content)s?(?:_text|_?\d+)?|system(?:_prompt)?"
)
_SPREADSHEET_ERROR = re.compile(
    r"#(?:N/[ADB]|NV|Н/Д|GETTING_DATA|[¡¿]?[^\W\d][\w/]*[!?]|#{2,})|Err:\d{3}|nan|NaN|NaT|<NA>|NULL|\\N"  # no value
    r"|=(?:\".*\"|[A-Z]{2,}\(.*\)|\$?[A-Z]\$?\d+(?:[-+*/&].*)?)"  # a formula
    r"|\d[.,]\d{2,5}E\+1\d|\d\d?-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"  # a long number, or 1/2 as a date
)
_logged: set[str] = set()
log = logging.getLogger(__name__)


def data_warnings(question: Question) -> list[str]:
    """Return a description of each likely mistake in a question, worded to follow "rows with"."""
    if task_folder(question):  # its agent writes the prompt
        return list(question.warnings)
    extra = {normalize_name(str(key)): value for key, value in question.extra.items()}
    texts = [part for message in question.messages for part in message.parts if isinstance(part, str)]
    prompt = "\n".join(texts)
    return [
        *question.warnings,
        *turn_warnings(question),
        *_unseen_media(question, extra, prompt),
        *_unseen_text(question, extra, _comparable(prompt)),
        *_damaged_values(question, extra, texts),
    ]


def log_data_warnings(question: Question) -> None:
    """Log each of a question's warnings that has not been logged before, with the row that it was found in."""
    for warning in data_warnings(question):
        if warning not in _logged:
            _logged.add(warning)
            log.warning(f"some rows have {warning} (the first is {question.origin}; `reelrl data check` lists them)")


def _unseen_media(question: Question, extra: dict[str, Any], prompt: str) -> Iterator[str]:
    if found := _MARKER.search(prompt):
        marker = _MARKER_NAMES.get(found[0], re.sub(r"\d+", "N", found[0]))
        remedy = "write <image> or <video> where each medium belongs" if question.media else "the row has no media"
        yield f"the marker {marker}, which stays as text; {remedy}"
    if not question.media and (named := sorted(extra.keys() & {"image_id", "video_id", "video_name"})):
        yield f"no media, and a column {named[0]}; if it names files, map it in data.columns.images or videos"
    if question.modality == "video" and (named := sorted(extra.keys() & {"video_start", "video_end"})):
        yield f"a column {named[0]}, which does not cut the video; put it in the video's own entry"


def _unseen_text(question: Question, extra: dict[str, Any], prompt: str) -> Iterator[str]:
    """Describe the choices, questions and context that a row holds and its prompt lacks.

    `extra_info` is meant for the reward, so its entries count only where the question plainly needs them.
    """
    columns, truth = set(map(normalize_name, question.unused_columns)), str(question.answer)
    for names in _choice_columns(extra):
        cells = [text for name in names for text in _texts(parse_structured(extra[name]))]
        choices = {_comparable(choice) for cell in cells for choice in _CHOICE_LABEL.split(cell)}
        is_letter = _LETTER_OR_INDEX.fullmatch(truth) and _comparable(truth) not in choices
        is_needed = names[0] in columns or is_letter or _ASKS_FOR_A_CHOICE.search(question.text)
        if is_needed and any(choice not in prompt for choice in choices if not re.fullmatch("[a-j]", choice)):
            yield f"choices that the prompt lacks, in {', '.join(names)}; add them with data.format_prompt"
    for name, value in extra.items():
        is_question = name in _QUESTIONS and isinstance(value, str)
        if not is_question and not (name in columns and _CONTEXT.fullmatch(name)):
            continue
        if any(_comparable(text) not in prompt for text in _texts(value)):
            if is_question:
                yield f"a {name} that the prompt lacks; if the model should see it, set data.columns.prompt={name}"
            else:
                remedy = "add it with data.format_prompt, or list it in data.columns.ignore"
                yield f"a column {name} that the model never sees; {remedy}"


def _choice_columns(extra: dict[str, Any]) -> list[list[str]]:
    """Return each set of columns that holds choices: one column with a list, or a column for each choice."""
    lists = [[name] for name in extra if _CHOICE_LIST.fullmatch(name)]
    singles = [name for name in extra if _ONE_CHOICE.fullmatch(name)]
    return [*lists, singles] if len(singles) > 1 and any(name[-1] in "a01" for name in singles) else lists


def _damaged_values(question: Question, extra: dict[str, Any], texts: list[str]) -> Iterator[str]:
    truths = list(_texts(question.answer))
    choices = [text for names in _choice_columns(extra) for name in names for text in _texts(extra[name])]
    reply = question.reply
    everything = [*texts, *truths, *choices, *((reply.text, reply.reasoning) if reply else ())]
    if any(map(LOST_BACKSLASH.search, everything)):
        yield r"a control character where LaTeX has a backslash, as in \boxed or \frac; in JSON, write \\boxed"
    elif any("\0" in text or "\x1b" in text for text in everything):
        yield "a NUL or a terminal's escape code in the text, which is passed on as it is; remove it"
    for role, values in (("ground truth", truths), ("question", [question.text]), ("choice", choices)):
        if any(map(_SPREADSHEET_ERROR.fullmatch, values)):
            yield f"a {role} that a spreadsheet or an export left behind, such as #N/A, nan or a formula; correct it"
    if any(isinstance(item, dict) for item in (question.answer if isinstance(question.answer, list) else ())):
        yield "a list of structs as the ground truth, each of which counts as right; if not, set data.columns.answer"


def _texts(value: Any) -> Iterator[str]:
    """Yield the strings and numbers in a value at any depth, as text. The labels of choices are left out."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("label", "labels", "id")]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _comparable(text: str) -> str:
    """Return text without the markers, spaces, dollar signs and case that may differ between two copies of it."""
    return "".join(unicodedata.normalize("NFKC", _MARKER.sub("", text)).replace("$", "").casefold().split())
