"""Write Questions as size-bounded Parquet shards in verl's columns."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from reelrl.data.tables.table import GROUP_BYTES, GROUP_ROWS
from reelrl.data.turn_fields import AS_JSON, as_json_text
from reelrl.data.values import without_nulls
from reelrl.files import atomic
from reelrl.types import KINDS, MediaRef, Message, Question

Row = dict[str, Any]
Shape = tuple[tuple[str, Any], ...]  # the keys of a row's entries of one kind, with their types

_TEXT = pa.string()
_TYPES = {
    str: _TEXT,
    bytes: pa.binary(),
    int: pa.int64(),
    float: pa.float64(),
    list: pa.list_(_TEXT),
    type(None): _TEXT,
}
_PLAIN: dict[str, Shape] = {"image": (("bytes", pa.binary()), ("path", _TEXT)), "video": (("video", _TEXT),)}
_PLAIN_TURN: Shape = (("role", _TEXT), ("content", _TEXT))
_CALL = pa.struct({"type": _TEXT, "id": _TEXT, "function": pa.struct({"name": _TEXT, "arguments": _TEXT})})
_FULL_TURN: Shape = (
    *_PLAIN_TURN,
    ("reasoning_content", _TEXT),
    ("tool_calls", pa.list_(_CALL)),
    ("name", _TEXT),
    ("tool_call_id", _TEXT),
    ("loss", pa.bool_()),
    (AS_JSON, _TEXT),
)
_TOP_LEVEL = ("ability", "agent_name", "env_name")  # where verl and DeepEyes look for them
_ARROW_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)
FOOTER_BYTES = 32 << 10


def write_shard(path: Path, rows: list[Row], schema: pa.Schema) -> None:
    """Write rows to one Parquet file atomically, in row groups of bounded size."""
    with ExitStack() as stack:
        _ShardWriter(stack, path, schema).flush(rows)


def _as_json(value: Any) -> str:
    return json.dumps(value, default=str, sort_keys=True)


def _fits(value: Any, kind: pa.DataType) -> bool:
    """Return whether a value survives a round trip through Arrow, which drops unknown keys and turns 3 into 3.0."""
    if kind == _TEXT and isinstance(value, str) and value.isascii():
        return True
    with suppress(*_ARROW_ERRORS):
        return _as_json(without_nulls(pa.scalar(value, kind).as_py())) == _as_json(value)
    return False


def _common_type(values: list[Any]) -> pa.DataType | None:
    with suppress(*_ARROW_ERRORS):
        kind = pa.array(values).type
        if "struct<>" not in str(kind) and "null" not in str(kind):  # Parquet has no empty struct
            return kind
    return None


def options_of(ref: MediaRef) -> dict[str, Any]:
    """Return the options that are set on a media item."""
    return {key: value for key, value in vars(ref.options).items() if value is not None}


class RowFormat:
    """A RowFormat infers one schema from example questions, so that all the shards of a data set load together."""

    def __init__(self, examples: Sequence[Question], more_columns: dict[str, pa.DataType] | None = None) -> None:
        self._truth_type = _common_type([q.answer for q in examples if q.answer is not None]) or _TEXT
        values = defaultdict(list)
        for key, value in (item for question in examples for item in question.extra.items()):
            values[key].append(value)
        self._top_level = [key for key in _TOP_LEVEL if key in values and _common_type(values[key]) == _TEXT]
        types = {
            key: _common_type(found) or _common_type(found[:1])
            for key, found in values.items()
            if key not in self._top_level
        }
        self._extra = {key: kind for key, kind in types.items() if kind} | {"id": _TEXT}
        self._more_columns = dict.fromkeys(self._top_level, _TEXT) | (more_columns or {})
        self._has_full_turns = any(map(_needs_full_turns, examples))
        self._default_shapes = dict(_PLAIN)  # for rows without media of that kind
        for kind, plain in _PLAIN.items():
            options = Counter(_shape([options_of(r)]) for q in examples for r in q.media if r.kind == kind)
            self._default_shapes[kind] = plain + (options.most_common(1)[0][0] if options else ())

    def row(self, question: Question, place_video: Callable[[Path | bytes], str]) -> Row:
        """Convert a question to a row. Images are embedded; `place_video` returns the path for a video or a frame."""
        truth = {"style": "rule", "ground_truth": question.answer}
        if question.answer is not None and not _fits(question.answer, self._truth_type):
            text = question.answer if isinstance(question.answer, str) else _as_json(question.answer)
            truth["ground_truth"] = text if self._truth_type == _TEXT else None
            truth[AS_JSON] = _as_json({"ground_truth": question.answer})
        extra = question.extra | {"id": question.id}
        top = {key: extra.pop(key) for key in self._top_level if isinstance(extra.get(key), str)}
        unfit = {k: v for k, v in extra.items() if k not in self._extra or not _fits(v, self._extra[k])}
        return top | {
            **self._turn_columns(question),
            "images": [_image(ref) for ref in question.media if ref.kind == "image"],
            "videos": _videos([ref for ref in question.media if ref.kind == "video"], place_video),
            "data_source": question.source,
            "reward_model": truth,
            "extra_info": {k: v for k, v in extra.items() if k not in unfit}
            | {AS_JSON: (unfit and _as_json(unfit)) or None},
            "chat_template_kwargs": None if question.thinking is None else {"enable_thinking": question.thinking},
        }

    def _turn_columns(self, question: Question) -> Row:
        """Return the prompt and the reply. Where turns hold more than text, the reply is a list of one message."""
        reply = question.reply
        if not self._has_full_turns and not _needs_full_turns(question):
            return {"prompt": question.conversation, "response": reply and reply.text}
        written = question.conversation + ([reply.as_dict(reply.text)] if reply else [])
        turns = [each | {AS_JSON: turn.unread or None} for each, turn in zip(written, question.turns, strict=True)]
        end, tools = len(question.messages), as_json_text(question.tools) if question.tools else None
        return {"prompt": turns[:end], "response": turns[end:] or None, "tools": tools}

    def shapes(self, row: Row) -> tuple[Shape, ...]:
        """Return the struct fields of a row's turns, images and videos. Rows that share them can share a shard."""
        media = (_shape(row[f"{kind}s"]) or self._default_shapes[kind] for kind in KINDS)
        return (_FULL_TURN if "tools" in row else _PLAIN_TURN, *media)

    def schema(self, shapes: tuple[Shape, ...]) -> pa.Schema:
        """Return the Arrow schema for rows with these fields."""
        turn, *media = shapes
        columns = {
            "prompt": pa.list_(pa.struct(turn)),
            **{f"{kind}s": pa.list_(pa.struct(shape)) for kind, shape in zip(KINDS, media, strict=True)},
            "data_source": _TEXT,
            "reward_model": pa.struct({"style": _TEXT, "ground_truth": self._truth_type, AS_JSON: _TEXT}),
            "extra_info": pa.struct(self._extra | {AS_JSON: _TEXT}),
            "response": _TEXT,
            "chat_template_kwargs": pa.struct({"enable_thinking": pa.bool_()}),
        }
        if turn == _FULL_TURN:
            columns |= {"response": columns["prompt"], "tools": _TEXT}
        return pa.schema(columns | self._more_columns)


def _needs_full_turns(question: Question) -> bool:
    """Return whether roles and texts alone would not read back as this question."""
    ends_in_two_replies = question.reply and question.messages[-1].role == "assistant"
    return bool(question.tools or ends_in_two_replies) or any(t != Message(t.role, t.parts) for t in question.turns)


def _shape(entries: Iterable[Row]) -> Shape:
    return tuple({key: _TYPES[type(value)] for entry in entries for key, value in entry.items()}.items())


def _image(ref: MediaRef) -> Row:
    content = ref.source.read_bytes() if isinstance(ref.source, Path) else ref.source
    return {"bytes": content, "path": None} | options_of(ref)


def _videos(refs: list[MediaRef], place: Callable[[Path | bytes], str]) -> list[Row]:
    """Build a row's video entries. Next to files, frame lists go under `frames`, since a key has one type."""
    frames_key = "video" if all(isinstance(ref.source, tuple) for ref in refs) else "frames"
    return [
        ({frames_key: list(map(place, ref.source))} if isinstance(ref.source, tuple) else {"video": place(ref.source)})
        | options_of(ref)
        for ref in refs
    ]


def _size(value: Any) -> int:
    """Return an upper bound on the bytes that a value takes in a shard."""
    if isinstance(value, dict | list):
        return 8 + sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 8 + len(value.encode() if isinstance(value, str) else value if isinstance(value, bytes) else b"")


class _ShardWriter:
    """A _ShardWriter writes row groups of about one block. The file gets its final name when `stack` closes."""

    def __init__(self, stack: ExitStack, path: Path, schema: pa.Schema) -> None:
        self.stack, self.path, self.rows, self.bytes = stack, path, 0, 0
        file = stack.enter_context(stack.enter_context(atomic(path)).open("wb"))
        self._writer = stack.enter_context(pq.ParquetWriter(file, schema, compression="zstd"))
        self._pending: list[Row] = []
        self._pending_bytes = 0

    def add(self, row: Row, size: int) -> None:
        if self._pending and (self._pending_bytes + size > GROUP_BYTES or len(self._pending) == GROUP_ROWS):
            self.flush()
        self._pending.append(row)
        self.rows, self.bytes, self._pending_bytes = self.rows + 1, self.bytes + size, self._pending_bytes + size

    def flush(self, more: Iterable[Row] = ()) -> None:
        for row in more:
            self.add(row, _size(row))
        self._writer.write_table(pa.Table.from_pylist(self._pending, self._writer.schema))
        self._pending, self._pending_bytes = [], 0


def write_shards(rows: Iterable[Row], row_format: RowFormat, stem: Path, max_bytes: float) -> dict[Path, int]:
    """Write rows to `stem-000.parquet` and onwards, and return each file's row count.

    A shard exceeds `max_bytes` only if a single row does. Rows whose media have different options go to different
    shards: Arrow would give them each other's keys as nulls, and qwen-vl-utils tests only whether a key is present.
    """
    current: dict[tuple[Shape, ...], _ShardWriter] = {}
    shards: list[_ShardWriter] = []
    with ExitStack() as stack:
        for row in rows:
            shard, size = current.get(shapes := row_format.shapes(row)), _size(row)
            if shard and shard.bytes + size > 0.99 * max_bytes - FOOTER_BYTES:
                shard.flush()
                shard.stack.close()
                shard = None
            if not shard:
                path = stem.with_name(f"{stem.name}-{len(shards):03d}.parquet")
                shard = current[shapes] = _ShardWriter(
                    stack.enter_context(ExitStack()), path, row_format.schema(shapes)
                )
                shards.append(shard)
            shard.add(row, size)
        for shard in current.values():
            shard.flush()
    return {shard.path: shard.rows for shard in shards}
