"""Score replies that a file already holds, with no model and without opening any media."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from reelrl.config import Settings
from reelrl.data.columns import Columns, normalize_name
from reelrl.data.layouts import read_fields, source_of
from reelrl.data.messages import read_turns, text_of
from reelrl.data.rows import NO_SOURCE
from reelrl.data.sources import find_files
from reelrl.data.tables.opening import open_table
from reelrl.errors import InputError, suggest
from reelrl.rewards import Response, Scorer
from reelrl.types import MediaRef, Message, Question, Reward, StopReason

BATCH = 256  # rows that are held at one time


@dataclass(frozen=True)
class ReplyFormat:
    """A ReplyFormat says where a file has its replies, and what a run would have known about them."""

    column: str
    stop_reason_column: str | None = None
    starts_in_thinking: bool = False


def score_file(path: str, replies: ReplyFormat, settings: Settings) -> Iterator[tuple[str, Reward]]:
    """Yield each row's origin and reward, in order. A row that can't be read gets a reward with an error."""
    rows = _read_rows(path, replies, settings)
    with closing(Scorer(settings.reward)) as scorer:
        while batch := list(islice(rows, BATCH)):
            rewards = iter(scorer.score(case for _, case in batch if not isinstance(case, str)))
            for origin, case in batch:
                yield origin, Reward(error=case) if isinstance(case, str) else next(rewards)


def _read_rows(
    path: str, replies: ReplyFormat, settings: Settings
) -> Iterator[tuple[str, tuple[Question, Response] | str]]:
    for file in find_files(path, None, ""):
        table = open_table(file, settings.data, Columns(settings.data.columns).role_of)
        for name in filter(None, (replies.column, replies.stop_reason_column)):
            if normalize_name(name) not in map(normalize_name, table.columns):
                raise InputError(f"{file} has no column {name}; {suggest(name, table.columns)}")
        columns = Columns(settings.data.columns, table.columns)
        for number, record in (row for group in table.groups for row in table.read(group, group.rows, None)):
            origin, values = f"{file} row {number}", dict(record.values or {})
            try:
                if record.problem:
                    raise InputError(record.problem)
                response = _take_response(values, replies)
                yield origin, (_question(values, columns, origin), response)
            except InputError as error:
                yield origin, str(error)


def _take_response(values: dict[str, Any], replies: ReplyFormat) -> Response:
    """Remove the reply from the row, so that it can't be mistaken for the ground truth."""

    def take(name: str | None) -> Any:
        keys = [key for key in values if name and normalize_name(key) == normalize_name(name)]
        return values.pop(keys[0]) if keys else None

    reply, stop_reason = take(replies.column), take(replies.stop_reason_column)
    if isinstance(reply, list) and reply and isinstance(reply[-1], dict):
        reply = text_of(read_turns(reply)[-1])
    if reply is None or isinstance(reply, list | dict):
        raise InputError(f"{replies.column} is {reply!r:.40}; give one reply in each row, as text or as messages")
    return Response(str(reply), replies.starts_in_thinking, stop_reason in (StopReason.LENGTH, StopReason.CONTEXT))


def _question(values: dict[str, Any], columns: Columns, origin: str) -> Question:
    """Build a question that has all that a reward reads. The prompt may be missing, and the media stay unread."""
    has_prompt = any(values[key] and columns.needed_for("prompt", key) for key in values)
    (fields,) = read_fields(values if has_prompt else values | {"prompt": "?"}, columns, split_pairs=False)
    messages = tuple(Message(turn.role, (text_of(turn),)) for turn in fields.turns)
    media = tuple(MediaRef(kind, b"") for kind, entries in fields.media.items() if entries)
    source = source_of(values, columns) or NO_SOURCE
    return Question(fields.id or origin, source, messages, media, fields.answer, fields.extra, origin)
