"""Stream the rows of a JSON array, of JSON Lines, or of concatenated JSON objects."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from reelrl.data.tables.table import NotADataTable, Record
from reelrl.errors import InputError

CHUNK = 1 << 20
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\n]*\n)*")  # comments, fences, byte-order marks
_NEVER_A_ROW = ("//", "#", "```")


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} is given twice")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys, strict=False)


def read_json_rows(file: TextIO, name: str, is_question: Callable[[str], bool]) -> Iterator[Record]:
    """Yield a file's records. `is_question` says whether a key names a prompt column."""
    lines = [line for line in map(str.strip, file.read(CHUNK).split("\n")) if line.startswith(("{", "["))]
    file.seek(0)
    starts_broken = len(lines) > 1 and not lines[0].endswith(("[", "{")) and not name.lower().endswith(".json")
    if len(lines) > 1 and (
        _is_complete_object(lines[0]) or (starts_broken and lines[0][0] == "{" and _is_complete_object(lines[1]))
    ):
        yield from _read_json_lines(file)
        return
    for count, (value, line, in_array) in enumerate(_JsonScanner(file, name)):
        if count or in_array:
            yield _record(value, line)
        else:
            yield from (_record(row, None) for row in _unwrap_rows(value, name, is_question))


def _is_complete_object(line: str) -> bool:
    try:
        return isinstance(_DECODER.decode(line.removesuffix(",")), dict)
    except (ValueError, RecursionError):
        return False


def _record(value: Any, line: int | None) -> Record:
    if isinstance(value, dict):
        return Record(value, line)
    return Record({}, line, f"it is {json.dumps(value, ensure_ascii=False):.40}; write each row as an object")


def _read_json_lines(file: TextIO) -> Iterator[Record]:
    """Yield the records of JSON Lines. A broken line becomes a record with a problem, so one check finds them all."""
    for number, line in enumerate(file, 1):
        if (text := line.strip().lstrip("\ufeff")) and not text.startswith(_NEVER_A_ROW):
            try:
                yield _record(_DECODER.decode(text.removesuffix(",")), number)
            except (ValueError, RecursionError) as error:
                yield Record({}, number, _explain(error))


def _explain(error: Exception) -> str:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        found, before = error.doc[error.pos :][:2].strip(), error.doc[: error.pos].rstrip()[-1:]
        causes = {
            "a comma stands before a closing bracket": before == "," and found[:1] in ("}", "]"),
            "JSON has no comments": found.startswith(("//", "/*", "#")),
            "JSON needs straight double quotes": found[:1] in ("'", "“", "”"),
            "a backslash must be doubled, or written as /": "escape" in error.msg,
            "it ends too soon": not found or error.msg.startswith("Unterminated"),
        }
        cause = next((text for text, applies in causes.items() if applies), f"{error.msg}, at {found!r}")
    return f"it is not valid JSON ({cause}); correct it"


class _JsonScanner:
    """A _JsonScanner yields (value, line, in_array) for each top-level value, or each item of a top-level array."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line, self._ended = "", 0, 1, False

    def __iter__(self) -> Iterator[tuple[Any, int, bool]]:
        in_array = False
        while first := self._skip():
            if first == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self._at + 1)
            else:
                line = self._line
                yield self._decode(), line, in_array
        if in_array:
            raise InputError(f"{self._name} ends at line {self._line}, inside its array; copy or write it again")

    def _read_more(self) -> None:
        more = self._file.read(max(CHUNK, len(self._text) - self._at))
        self._text, self._at, self._ended = self._text[self._at :] + (more or "\n"), 0, not more

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _skip(self) -> str:
        """Advance to the next value or bracket, and return its first character."""
        while True:
            if between := _BETWEEN_ROWS.match(self._text, self._at):
                self._advance(between.end())
            if self._ended or len(self._text) - self._at > CHUNK // 2:
                return self._text[self._at : self._at + 1]
            self._read_more()

    def _decode(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                at = error.pos if isinstance(error, json.JSONDecodeError) else self._at
                if not self._ended and (at > len(self._text) - 16 or str(error).startswith("Unterminated")):
                    self._read_more()
                    continue
                self._advance(min(at, len(self._text.rstrip())))
                raise InputError(f"{self._name} line {self._line}: {_explain(error)}") from error
            self._advance(end)
            return value


def _unwrap_rows(value: Any, name: str, is_question: Callable[[str], bool]) -> list[Any]:
    """Return the rows in a top-level object, which may be one row, pandas' columns, a wrapped list, or rows by id."""
    if not isinstance(value, dict) or not value:
        return [value]
    members = list(value.values())
    if prompts := [value[key] for key in value if is_question(key)]:
        indices = [range(len(m)) if isinstance(m, list) else list(m) if isinstance(m, dict) else None for m in members]
        is_messages = isinstance(prompts[0], list) and any(isinstance(item, dict) for item in prompts[0])
        if not is_messages and indices[0] and all(index == indices[0] for index in indices):
            return [{key: column[i] for key, column in value.items()} for i in indices[0]]
        return [value]

    def is_row(item: Any) -> bool:
        return isinstance(item, dict) and any(map(is_question, item))

    if all(map(is_row, members)):
        return [{"id": key} | row for key, row in value.items()]
    lists = [key for key, items in value.items() if isinstance(items, list) and any(map(is_row, items))]
    if len(lists) > 1:
        raise InputError(f"{name} holds several lists of rows ({', '.join(lists)}); save each as a file of its own")
    if not lists and value.keys() >= {"columns", "data"}:
        raise NotADataTable(f'{name} is in pandas\' "split" form; save it with orient="records"')
    return value[lists[0]] if lists else [value]
