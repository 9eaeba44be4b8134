"""Read boxes, points and time spans from a reply or a ground truth, in the forms that models and data sets write."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from reelrl.rewards.extraction import NoAnswer, Response, marked_spans, without_thinking
from reelrl.rewards.rules import TIME, seconds

_NUMBER = r"-?(?:\d{1,9}(?:\.\d+)?|\.\d+)(?:e-\d+)?"
_VALUE = rf"""["']?({_NUMBER})["']?"""
_TWO, _FOUR = (r"(?:\s*,\s*|\s+)".join([_VALUE] * count) for count in (2, 4))
_PAIR = rf"[\[(]\s*{_TWO}\s*[\])]"
_LISTED_BOX = re.compile(rf"(?:[\[(]|<b?box>|\A)\s*{_FOUR}\s*(?:[\])]|</b?box>|\Z)")
_BOX = re.compile(rf"{_LISTED_BOX.pattern}|{_PAIR}\s*,\s*{_PAIR}")
_POINT = re.compile(rf"(?:[\[(]|<point>|\A)\s*{_TWO}\s*(?:[\])]|</point>|\Z)|\bx\d*={_VALUE},?\s*y\d*={_VALUE}")
_STAMP = rf"""(?<![\d.:])["']?({TIME})(?: ?(?:seconds|sec|s)\b)?["']?"""
_SPAN = re.compile(
    rf"(?:[\[(]|\A)\s*{_STAMP}\s*,\s*{_STAMP}\s*(?:[\])]|\Z)|{_STAMP} ?(?:to|until|-|–|~) ?{_STAMP}"
    rf"|(?:between |\A){_STAMP} and {_STAMP}"
)
_OBJECT = re.compile(r"(\{[^{}]*\})")
_FIELD = re.compile(r"""["'](\w+)["']\s*:\s*(?:"([^"]*)"|'([^']*)'|([-\d.:e]+))""")
_KEY_BEFORE = re.compile(rf"""(?<![\d.:])({TIME})s?["']?\s*:\s*\Z""")
_BOX_FIELDS = (
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("left", "top", "right", "bottom"),
)
_SPAN_FIELDS = (("start", "end"), ("start_time", "end_time"))
_NOTHING = re.compile(r"(?:```\w*)?\W*(?:\[\s*\]|none|null|no objects?)\W*", re.I)
_TOOL_CALL = re.compile(r"<(tool_call|grounding)>.*?(?:</\1>|\Z)", re.S)
_GLUE = re.compile(r"<glue>((?:(?!<glue>).)*?)</glue>", re.S)


@dataclass(frozen=True)
class Location:
    """A Location is a box (left, top, right, bottom), a point (x, y) or a time span (start, end), as it was written."""

    values: tuple[float, ...]
    label: str | None = None
    frame: float | None = None  # the time or the frame's number that a track gives for it


def answer_text(response: Response) -> str:
    """Return the part of a reply that holds its answer, or raise NoAnswer.

    That is what its answer tags or `\\boxed{}` hold, or else all that is neither thinking nor a tool call.
    """
    text = _TOOL_CALL.sub("", without_thinking(response))
    if text.count("<answer>") > text.count("</answer>") and response.is_truncated:
        raise NoAnswer("it was cut off inside its answer")
    marked = _GLUE.findall(text) or [content for content, _, _ in marked_spans(text)]  # <glue> is VideoChat-R1's
    return "\n".join(dict.fromkeys(part.strip() for part in marked or [text]))


def truth_text(truth: Any) -> str:
    """Return a ground truth as the text of an answer. Lists and structs are written as JSON."""
    if not isinstance(truth, str):
        return json.dumps(truth, ensure_ascii=False, default=lambda value: getattr(value, "tolist", value.__str__)())
    try:
        return answer_text(Response(truth))
    except NoAnswer:
        return ""


def has_stray_list(text: str) -> bool:
    """Return whether the text has a list of numbers that is too long or too short to be a box, a point or a span."""
    lengths = (len(re.findall(_NUMBER, numbers)) for numbers in re.findall(r"\[[-\d.,\s]+\]", text))
    return any(length not in (0, 2, 4) for length in lengths)


def with_absent_boxes(text: str) -> str:
    """Write each null in a list of boxes as [0, 0, 0, 0], so that the boxes after it keep their places."""
    return re.sub(r"(?<=[\[,])\s*(?:null|None|\[\s*\])(?=\s*[,\]])", "[0, 0, 0, 0]", text)


def says_nothing_is_there(text: str) -> bool:
    """Return whether an answer is an empty list, `None` or `No Objects`."""
    return len(text) < 80 and bool(_NOTHING.fullmatch(text))


def find_boxes(text: str, corners: bool = True) -> list[Location]:
    """Return the boxes in a text, in order. With `corners`, two points such as `(1,2),(3,4)` are a box too."""
    return list(_find(text, _BOX if corners else _LISTED_BOX, _BOX_FIELDS))


def find_points(text: str) -> list[Location]:
    """Return the points in a text, in order."""
    return list(_find(text, _POINT, (("x", "y"),)))


def find_spans(text: str) -> list[Location]:
    """Return the time spans in a text, in seconds and in order."""
    return list(_find(text, _SPAN, _SPAN_FIELDS))


def _find(text: str, pattern: re.Pattern[str], field_names: tuple[tuple[str, ...], ...]) -> Iterator[Location]:
    """Yield the pattern's matches, and the JSON objects that have one of these sets of fields.

    JSON is read by patterns, since models write it with single quotes, in fences and with stray commas.
    """
    for number, part in enumerate(_OBJECT.split(text)):
        fields = {key.lower(): "".join(value) for key, *value in _FIELD.findall(part)} if number % 2 else {}
        label = fields.get("label", "").strip().casefold() or None
        frame = _number(next((fields[key] for key in ("time", "timestamp", "frame") if key in fields), ""))
        for names in field_names:
            if len(values := [v for name in names if (v := _number(fields.get(name, ""))) is not None]) == len(names):
                yield Location(tuple(values), label, frame)
                break
        else:
            for match in pattern.finditer(part):
                key = _KEY_BEFORE.search(part[max(0, match.start() - 40) : match.start()])
                values = [v for group in match.groups("") if (v := _number(group)) is not None]
                yield Location(tuple(values), label, seconds(key[1]) if key else frame)


def _number(text: str) -> float | None:
    """Return the value of a number or of a time such as `1:05`, and None for any other text."""
    if re.fullmatch(_NUMBER, text):
        return float(text)
    return seconds(text) if re.fullmatch(TIME, text) else None
