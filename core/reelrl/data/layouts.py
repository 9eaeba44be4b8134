"""Extract the prompt, media and ground truth from a row in any supported layout (verl, EasyR1, TRL and others)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from reelrl.data.columns import FLAT_QUESTIONS, Columns, by_plain_name, normalize_name
from reelrl.data.entries import as_entries, is_same_medium, kind_by_name
from reelrl.data.messages import RawMessage, has_media, read_reply_turns, read_turns, text_of
from reelrl.data.turn_fields import AS_JSON, read_tools
from reelrl.data.values import LOST_BACKSLASH, as_label, clean_text, parse_structured, without_nulls
from reelrl.errors import InputError
from reelrl.types import KINDS, MediaKind

_TAGGED = re.compile(r"\s*(?:<think>.*</think>\s*)?<answer>((?:(?!<answer>).)*)</answer>\s*", re.S)
_UNSUPPORTED = {"audio": "sound", "audios": "sound", "objects": "ms-swift's grounding objects"}
_MEDIA_DEFAULTS = ("min_pixels", "max_pixels", "fps")
_MAYBE_PASSAGES = ("text", "content")  # names of a reply, and also of what a question is about
_TRUTH_LIKE = re.compile(r"(?:gold(?:en)?|gt|correct|expected|truth)(?:_\w+)?|reference|ans|\w+_answers?")


@dataclass
class RowFields:
    """RowFields holds the parts of one question, before its media entries are parsed."""

    turns: list[RawMessage] = field(default_factory=list)
    media: dict[MediaKind, list[Any]] = field(default_factory=dict)
    media_defaults: dict[str, Any] = field(default_factory=dict)
    answer: Any = None
    reply: str | None = None
    reply_turn: RawMessage = field(default_factory=lambda: RawMessage("assistant", ""))  # the reply's other fields
    tools: tuple[dict[str, Any], ...] = ()
    id: str | None = None
    thinking: bool | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    unused_columns: tuple[str, ...] = ()
    warnings: list[str] = field(default_factory=list)
    is_plain_prompt: bool = False


def source_of(values: dict[str, Any], columns: Columns) -> str | None:
    """Return a row's data source, or None if it has none."""
    found = without_nulls(columns.filled("source", by_plain_name(values)))
    return as_label(next(iter(found.values()))) or None if found else None


def read_fields(values: dict[str, Any], columns: Columns, split_pairs: bool) -> list[RowFields]:
    """Return the fields of each question in a row. With `split_pairs`, a LLaVA row may hold several questions."""
    row, fields = _Row(values, columns), RowFields()
    column, fields.turns = _read_prompt(row)
    fields.media = _read_media(row)
    _read_template_options(row, fields)
    reward_model, extra = row.mapping("reward_model"), row.mapping("extra_info")
    fields.tools = read_tools(row.values.get("tools"))
    if isinstance(stated := _read_reply(row), list):
        fields.turns += stated
    else:
        fields.reply = stated
    if fields.turns[-1].role == "assistant":
        fields.reply_turn = fields.turns.pop()
        fields.reply = text_of(fields.reply_turn)
    if fields.reply and isinstance(row.find("answer").get("label"), bool) and len(row.find("answer")) == 1:
        raise InputError(
            "its label says whether the reply is good, as in preference data; keep the good rows, and drop that column"
        )
    if "answer" not in columns.mapped and "ground_truth" in reward_model:
        fields.answer = reward_model["ground_truth"]
    else:
        # After verl's and TRL's `prompt`, an assistant turn is a prefill, and not a ground truth.
        reply = None if "reward_model" in row.values or (column == "prompt" and not row.find("reply")) else fields.reply
        reply = reply if fields.reply_turn.is_answer else None
        fields.answer = _ground_truth(row.take("answer", keep=True), reply)
        if reply and not row.find("answer"):
            fields.warnings += _doubtful_truth(row)
    _apply_video_r1(row, fields)
    row_id = row.take("id") if "id" in columns.mapped or "id" not in extra else extra["id"]
    fields.id = None if row_id is None else as_label(row_id)
    if not fields.turns:
        raise InputError("the prompt has only an assistant turn; put a question before it")
    has_any_media = any(fields.media.values()) or any(map(has_media, fields.turns))
    is_text = column == "prompt" and isinstance(parse_structured(row.values[column]), str)
    fields.is_plain_prompt = is_text and len(fields.turns) == 1 and not has_any_media
    unused = row.unused(has_any_media)
    fields.extra, fields.unused_columns = unused | extra, tuple(unused)
    fields.warnings += _other_media(row, fields.media) if has_any_media else _empty_media(values, row)
    if "options" in fields.extra:
        fields.extra["options"] = parse_structured(fields.extra["options"])
    return _split_pairs(fields) if split_pairs and column == "conversations" else [fields]


class _Row:
    """A _Row holds values by normalized column name, and tracks which columns have been consumed."""

    def __init__(self, values: dict[str, Any], columns: Columns) -> None:
        self._raw = without_nulls({key: value for key, value in values.items() if columns.role_of(key) != "ignore"})
        self.values, self.columns, self.used = by_plain_name(self._raw), columns, {"data_source", "video_metadata"}

    def find(self, role: str) -> dict[str, Any]:
        return self.columns.filled(role, self.values)

    def take(self, role: str, keep: bool = False) -> Any:
        """Consume and return the first value for a role. With `keep`, the column is still passed to the reward."""
        for name, value in self.find(role).items():
            if not keep:
                self.used.add(name)
            return value
        return None

    def shown(self, kind: MediaKind) -> dict[str, Any]:
        """Return the media columns that the model gets: all that `data.columns` names, or else the first."""
        found = list(self.find(role := f"{kind}s").items())
        return dict(found if role in self.columns.mapped else found[:1])

    def pop(self, name: str) -> Any:
        self.used.add(name)
        return self.values.get(name)

    def mapping(self, name: str) -> dict[str, Any]:
        """Consume and return a struct column, which may be stored as JSON or flattened into `name.key` columns."""
        value = parse_structured(self.pop(name) or {})
        if not isinstance(value, dict):
            raise InputError(f"{name} is {value!r:.40}, and not a mapping; store it as a struct or as JSON")
        value |= {key.partition(".")[2]: self.pop(key) for key in self.values if key.startswith(f"{name}.")}
        return value | more if isinstance(more := parse_structured(value.pop(AS_JSON, None)), dict) else value

    def unused(self, has_any_media: bool) -> dict[str, Any]:
        """Return the unused columns, which go to `extra_info`. Raise if one holds media that the model would miss."""
        unused = {}
        for column, value in self._raw.items():
            if (name := normalize_name(column)) in self.used or value in ("", []):
                continue
            ignore = f"list {column} in data.columns.ignore"
            if name in _UNSUPPORTED:
                raise InputError(
                    f"{column} holds {_UNSUPPORTED[name]}, which reelrl does not support as model input; {ignore}"
                )
            first = next(iter(as_entries(value)), None)
            if (kind := _kind_of(first)) and (not has_any_media or re.fullmatch(r"(?:image|video)_?\d+", name)):
                remedy = f"set data.columns.{kind}s={column}, or {ignore}"
                raise InputError(f"{column} holds an image or video that the model would not see; {remedy}")
            if not _is_bytes(first):
                unused[column] = value
        return unused


def _read_prompt(row: _Row) -> tuple[str, list[RawMessage]]:
    if not (found := row.find("prompt")):
        raise InputError("the prompt is empty or missing; give one, set data.columns.prompt, or remove the row")
    name, prompt = next(iter(found.items()))
    if name in FLAT_QUESTIONS and len(found) > 1:
        if list(found) != ["instruction", "input"]:
            raise InputError(f"{' and '.join(found)} could each be the question; name one in data.columns.prompt")
        prompt = f"{prompt}\n{row.pop('input')}"
    row.used.add(name)
    turns = read_turns(prompt)
    if history := parse_structured(row.pop("history")):
        turns = read_turns(history) + turns
    if turns[0].role != "system" and (system := row.take("system")):
        turns.insert(0, RawMessage("system", str(system)))
    return name, turns


def _read_media(row: _Row) -> dict[MediaKind, list[Any]]:
    media: dict[MediaKind, list[Any]] = {}
    for kind in KINDS:
        row.used.update(row.find(f"{kind}s"))
        media[kind] = [entry for value in row.shown(kind).values() for entry in as_entries(value, kind)]
    if not any(media.values()):  # Video-R1 and image folders have one column for both kinds
        stated = str(row.values.get("data_type", "")).strip().lower()
        for name in filter(row.values.get, ("path", "file_name")):
            if named := next((kind for kind in KINDS if kind == stated), None) or kind_by_name(row.values[name]):
                return media | {named: as_entries(row.pop(name), named)}
        if stated in KINDS:
            raise InputError(f"its data_type is {stated}, and it has no path; give one, or remove the row")
    return media


def _other_media(row: _Row, media: dict[MediaKind, list[Any]]) -> Iterator[str]:
    """Yield a warning for each column with an image or video that differs from those which the model gets."""
    shown = [item for entries in media.values() for entry in entries for item in as_entries(entry)]
    skipped = {name: kind for kind in KINDS for name in row.find(f"{kind}s").keys() - row.shown(kind).keys()}
    for name, value in row.values.items():
        if name not in skipped and (name in row.used or row.columns.role_of(name)):
            continue
        others = [item for entry in as_entries(value, skipped.get(name)) for item in as_entries(entry)]
        if not others or not (kind := skipped.get(name) or _kind_of(others[0])):
            continue
        # A name beside embedded bytes usually says where they came from, unless its column plainly holds media.
        agrees = (True,) if name.removesuffix("s") in KINDS else (True, None)
        if shown and not all(any(is_same_medium(other, entry) in agrees for entry in shown) for other in others):
            remedy = f"list all its media columns in data.columns.{kind}s, or {name} in data.columns.ignore"
            yield f"media in {name} that the model never sees; {remedy}"


def _empty_media(values: dict[str, Any], row: _Row) -> Iterator[str]:
    """Yield a warning if a row without media has a blank media cell. An empty list, or verl's null, is deliberate."""
    cells = {
        column: value
        for column, value in values.items()
        if row.columns.role_of(column) in ("images", "videos") or normalize_name(column) == "file_name"
    }
    blank = [column for column in cells if not as_entries(row.values.get(normalize_name(column)))]
    is_verl = "reward_model" in row.values and all(value is None for value in cells.values())
    if blank and not is_verl and [] not in map(parse_structured, cells.values()):
        yield f"an empty {blank[0]} cell, so the question is asked without media; fill it, unless that is meant"


def _kind_of(entry: Any) -> MediaKind | None:
    return kind_by_name(entry) or ("image" if _is_bytes(entry) else None)


def _is_bytes(entry: Any) -> bool:
    return isinstance(entry, bytes) or (isinstance(entry, dict) and "bytes" in entry)


def _read_template_options(row: _Row, fields: RowFields) -> None:
    options = row.mapping("chat_template_kwargs")
    for key, value in options.items():
        if key not in _MEDIA_DEFAULTS and not (key == "enable_thinking" and isinstance(value, bool)):
            allowed = f"{', '.join(_MEDIA_DEFAULTS)}, and enable_thinking as true or false"
            raise InputError(f"chat_template_kwargs has {key} = {value!r:.40}; it may hold {allowed}")
    fields.thinking, fields.media_defaults = options.pop("enable_thinking", None), options


def _read_reply(row: _Row) -> str | list[RawMessage] | None:
    for name, value in row.find("reply").items():
        if name in _MAYBE_PASSAGES and (row.find("answer") or "reward_model" in row.values):
            continue  # next to a ground truth, these columns are probably not a reply
        row.used.add(name)
        return read_reply_turns(value) if isinstance(value, list) else clean_text(str(value))
    return None


def _ground_truth(stated: Any, reply: str | None) -> Any:
    truth = reply if stated is None else stated
    if not isinstance(truth, str):
        return truth
    text = clean_text(tagged[1] if (tagged := _TAGGED.fullmatch(truth)) else truth).strip(" ")
    return text if LOST_BACKSLASH.match(text) else text.strip()  # stripping would hide the damage from `data check`


def _doubtful_truth(row: _Row) -> Iterator[str]:
    """Yield a warning if the reply, which stands in for a missing ground truth, is probably something else."""
    column = next(iter(row.find("reply")), "the last turn")
    if other := next(filter(_TRUTH_LIKE.fullmatch, row.values), None):
        yield f"a ground truth taken from {column}, and not from {other}; for RL, set data.columns.answer={other}"
    elif column in _MAYBE_PASSAGES:
        yield f"a ground truth taken from {column}, which may be a passage; for RL, name it in data.columns.answer"


def _apply_video_r1(row: _Row, fields: RowFields) -> None:
    """Apply Video-R1's layout: append the options to the question, and build the SFT reply from `process`."""
    if "problem_type" not in row.values or "problem" not in row.used or "data_type" not in row.values:
        return
    if str(row.values["problem_type"]).strip().lower() == "multiple choice":
        options = parse_structured(row.values.get("options"))
        if not options or not isinstance(options, list):
            raise InputError(f"it is multiple choice, and its options are {options!r:.40}; give a list")
        fields.turns[-1] = RawMessage(
            "user", "\n".join([str(fields.turns[-1].content), "Options:", *map(str, options)])
        )
    if process := row.pop("process"):
        fields.reply = f"{process}\n<answer>{fields.answer}</answer>"


def _split_pairs(fields: RowFields) -> list[RowFields]:
    """Split a LLaVA row into one question for each question-answer pair.

    A row whose later turns have media of their own is a dialogue, and is not split.
    """
    system = fields.turns[: fields.turns[0].role == "system"]
    turns = [*fields.turns[len(system) :], replace(fields.reply_turn, content=fields.reply)]
    alternates = [turn.role for turn in turns] == ["user", "assistant"] * (len(turns) // 2)
    is_simple = alternates and fields.reply is not None and not any(map(has_media, turns[1:]))
    if (
        len(turns) == 2
        or not is_simple
        or not all(turn.is_answer for turn in turns)
        or not any(fields.media.values())
        or fields.answer != _ground_truth(None, fields.reply)
    ):
        return [fields]
    return [
        replace(fields, turns=[*system, prompt], reply=text, reply_turn=reply, answer=_ground_truth(None, text))
        for prompt, reply, text in zip(turns[::2], turns[1::2], map(text_of, turns[1::2]), strict=True)
    ]
