"""Detect rows that load, but are probably not read as their author intended. These warnings never stop a run."""

import re
from collections.abc import Iterator

from reelrl.data.columns import normalize_name
from reelrl.types import Question

_MEDIUM_TAG = re.compile(r"<(?:image|video|img)>")
_LETTER_OR_INDEX = re.compile(r"\(?[A-J]\)?|\d")


def data_warnings(question: Question) -> Iterator[str]:
    """Yield a description of each likely mistake in a question, worded to follow "rows with"."""
    extra, text = {normalize_name(str(key)): value for key, value in question.extra.items()}, question.text
    if not question.media and _MEDIUM_TAG.search(text):
        yield "no media, so <image>, <video> or <img> stays as text"
    if not question.media and (named := sorted(extra.keys() & {"image_id", "video_id", "video_name"})):
        yield f"no media, and a column {named[0]}; if it names files, map it in data.columns.images or videos"
    if question.modality == "video" and (named := sorted(extra.keys() & {"video_start", "video_end"})):
        yield f"a column {named[0]}, which does not cut the video; put it in the video's own entry"
    choices = extra.get("options") or extra.get("choices") or [extra[key] for key in ("a", "b") if key in extra]
    if isinstance(choices, list) and choices and _LETTER_OR_INDEX.fullmatch(str(question.answer)):
        choice_texts = [re.sub(r"^\(?[A-J][.):]\s*", "", str(choice)) for choice in choices]
        if str(question.answer) not in choice_texts and not all(choice_text in text for choice_text in choice_texts):
            yield "a letter or index answer, and choices that the prompt lacks; add them with data.format_prompt"
    for key in ("question", "query", "problem"):
        words = _MEDIUM_TAG.sub("", extra[key]).split() if isinstance(extra.get(key), str) else []
        if "".join(words) not in "".join(text.split()):
            yield f"a {key} that the prompt lacks; if the model should see it, set data.columns.prompt={key}"
    if any(isinstance(item, dict) for item in (question.answer if isinstance(question.answer, list) else ())):
        yield "a list of structs as the ground truth, which only your own reward can use; or set data.columns.answer"
