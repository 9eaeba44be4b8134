"""Score replies that a file already holds, with no model. Media are opened only if a reward asks for them."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from reelrl.config import Settings
from reelrl.data.columns import Columns, normalize_name
from reelrl.data.entries import Locate, read_entry
from reelrl.data.layouts import read_fields, source_of
from reelrl.data.locate import Locator
from reelrl.data.messages import RawMessage, place_media, read_turns, text_of
from reelrl.data.rows import NO_SOURCE
from reelrl.data.sources import find_files
from reelrl.data.tables.opening import open_table
from reelrl.data.values import parse_structured
from reelrl.errors import InputError, suggest
from reelrl.media import load_media
from reelrl.models.source import find_model
from reelrl.rewards import Response, Scorer, Turn
from reelrl.rewards.pixels import within_budget
from reelrl.types import Episode, MediaKind, MediaRef, Medium, Question, Reward, StopReason, ToolCall

Describe = Callable[[Medium], dict[str, Any]]
GROUPS = 32  # questions whose rows, and media, are held at one time
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplyFormat:
    """A ReplyFormat says where a file has its replies, and what a run would have known about them."""

    column: str
    stop_reason_column: str | None = None
    starts_in_thinking: bool = False
    tokens_column: str | None = None


@dataclass(frozen=True)
class _Row:
    origin: str
    case: tuple[Question, Response] | str  # or the reason why the row can't be scored
    asked: object  # equal for the rows that answer the same question


def score_file(path: str, replies: ReplyFormat, settings: Settings) -> Iterator[tuple[str, Reward]]:
    """Yield each row's origin and reward, in order. A row that can't be read gets a reward with an error.

    Consecutive rows with the same source, prompt, media and ground truth are scored as one group.
    """
    with closing(Scorer(settings.reward)) as scorer:
        scorer.set_run(settings)
        if scorer.counts_tokens and not replies.tokens_column:
            log.warning("each word and each mark counts as one token; for a model's own, name a column with --tokens")
        describe, sources = _describer(settings, scorer), set[str]()
        for file in find_files(path, None, ""):
            read = _read_rows(file, replies, settings, scorer, describe)
            groups = (list(rows) for _, rows in groupby(read, lambda row: row.asked))
            while batch := list(islice(groups, GROUPS)):
                cases = [[row.case for row in rows if not isinstance(row.case, str)] for rows in batch]
                sources |= {question.source for group in cases for question, _ in group}
                rewards = iter(scorer.score_groups(list(filter(None, cases))))
                for row in (row for rows in batch for row in rows):
                    yield row.origin, Reward(error=row.case) if isinstance(row.case, str) else next(rewards)
        scorer.routes.warn_if_function_is_unused(sources)


def _describer(settings: Settings, scorer: Scorer) -> Describe | None:
    """Return the function that describes a medium, as `model.path` sees it if that is set. None leaves media unread."""
    if not scorer.needs_geometry(knows_model=bool(settings.model.path)):
        return Medium.describe if scorer.needs_media else None
    if not settings.model.path:
        return Medium.describe
    source = find_model(settings.model, weights=False)
    from reelrl.models.families import load_family

    return load_family(source).describe


def _read_rows(
    file: Path, replies: ReplyFormat, settings: Settings, scorer: Scorer, describe: Describe | None
) -> Iterator[_Row]:
    data = settings.data
    table = open_table(file, data, Columns(data.columns).role_of)
    own = [name for name in (replies.column, replies.stop_reason_column, replies.tokens_column) if name]
    for name in own:
        if normalize_name(name) not in map(normalize_name, table.columns):
            raise InputError(f"{file} has no column {name}; {suggest(name, table.columns)}")
    columns, root = Columns(data.columns, table.columns), Path(data.media_root or file.parent).expanduser()
    locate = Locator(root, (), data.allow_urls) if describe else None
    others = [c for c in table.columns if not columns.role_of(c) and normalize_name(c) not in map(normalize_name, own)]
    last_asked, pixels, descriptions = None, tuple[Medium, ...](), tuple[dict[str, Any], ...]()
    for number, record in (row for group in table.groups for row in table.read(group, group.rows, None)):
        origin, values = f"{file} row {number}", dict(record.values or {})
        try:
            if record.problem:
                raise InputError(record.problem)
            response = _take_response(values, replies)
            question, asked = _read_question(values, columns, origin, locate)
            if response.turns:  # a reply in messages makes the row a conversation
                question = replace(question, is_plain_prompt=False)
            if describe and asked != last_asked:
                media = load_media(question, data)
                pixels, descriptions = within_budget(media if scorer.needs_media else ()), tuple(map(describe, media))
        except InputError as error:
            yield _Row(origin, str(error).removeprefix(f"{origin}: "), last_asked)  # it does not split a group
            continue
        scorer.routes.check_verl_source(question.source)
        if last_asked is None:
            scorer.check_columns([*others, *question.extra, "data_source"])
        yield _Row(origin, (question, replace(response, media=descriptions, pixels=pixels)), last_asked := asked)


def _take_response(values: dict[str, Any], replies: ReplyFormat) -> Response:
    """Remove the reply from the row, so that it can't be mistaken for the ground truth."""

    def take(name: str | None) -> Any:
        keys = [key for key in values if name and normalize_name(key) == normalize_name(name)]
        return values.pop(keys[0]) if keys else None

    reply, stated_reason, tokens = map(take, (replies.column, replies.stop_reason_column, replies.tokens_column))
    turns, calls = list[Turn](), list[ToolCall]()
    if isinstance(reply, list) and reply and isinstance(reply[-1], dict):
        messages = read_turns(reply)
        reply, (turns, calls) = text_of(messages[-1]), _read_episode(messages, replies.starts_in_thinking)
    if reply is None or isinstance(reply, list | dict):
        raise InputError(f"{replies.column} is {reply!r:.40}; give one reply in each row, as text or as messages")
    stop_reason = next((reason for reason in StopReason if reason == stated_reason), StopReason.END)
    return Response(
        str(reply),
        replies.starts_in_thinking,
        stop_reason in (StopReason.LENGTH, StopReason.CONTEXT),
        turns=tuple(turns),
        episode=Episode((), stop_reason=stop_reason, calls=tuple(calls)),
        token_ids=_token_ids(tokens, replies.tokens_column) if replies.tokens_column else None,
    )


def _read_episode(messages: list[RawMessage], starts_in_thinking: bool) -> tuple[list[Turn], list[ToolCall]]:
    """Return the assistant's turns, each with the text of the messages that answer it, and their tool calls."""
    turns, calls = list[Turn](), list[ToolCall]()
    for message in messages:
        if message.role == "assistant":
            calls += [ToolCall(len(turns), c.name, c.arguments) for c in message.with_parts(()).calls]
            turns.append(Turn(text_of(message), None, starts_in_thinking))
        elif turns:
            parts = [message.content] if isinstance(message.content, str) else message.content
            text = "".join(part.get("text") or "" if isinstance(part, dict) else str(part) for part in parts)
            turns[-1] = replace(turns[-1], observation=(turns[-1].observation or "") + text)
    return turns, calls


def _token_ids(cell: Any, column: str) -> tuple[int, ...]:
    """Return the ids in a cell. A number of tokens gives that many different ids."""
    value = parse_structured(cell)
    if isinstance(value, list) and all(isinstance(token, int) for token in value):
        return tuple(value)
    if not (number := re.fullmatch(r"(\d{1,7})(?:\.0)?", str(value).strip())):
        raise InputError(f"{column} is {cell!r:.40}; give the reply's token ids as a list, or their number")
    return tuple(range(int(number[1])))


def _read_question(
    values: dict[str, Any], columns: Columns, origin: str, locate: Locate | None
) -> tuple[Question, object]:
    """Return the row's question, and what tells it from other questions. The prompt may be missing.

    Without `locate`, the question knows only the kinds of its media.
    """
    has_prompt = any(values[key] and columns.needed_for("prompt", key) for key in values)
    (fields,) = read_fields(values if has_prompt else values | {"prompt": "?"}, columns, split_pairs=False)

    def read(kind: MediaKind, entry: Any) -> MediaRef:
        return read_entry(kind, entry, locate, fields.media_defaults) if locate else MediaRef(kind, b"")

    messages, media = place_media(fields.turns, fields.media, read)
    source = source_of(values, columns) or NO_SOURCE
    question = Question(fields.id or origin, source, messages, media, fields.answer, fields.extra, origin)
    question = replace(question, is_plain_prompt=has_prompt and fields.is_plain_prompt)
    return question, (source, fields.turns, fields.media, fields.answer)
