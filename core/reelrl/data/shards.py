"""Split a data file into blocks that can be read in bounded memory."""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

from reelrl.config.schema import ColumnSettings, DataSettings
from reelrl.data.columns import TASK_COLUMNS, Columns, mapped_columns, normalize_name
from reelrl.data.entries import Locate
from reelrl.data.manifest import ShardEntry, changed
from reelrl.data.rows import NO_SOURCE, RowReader
from reelrl.data.tables.opening import open_table
from reelrl.data.tables.parquet import ParquetTable
from reelrl.data.tables.table import GROUP_BYTES, GROUP_ROWS, NotADataTable, Record, RowGroup, Table
from reelrl.errors import InputError
from reelrl.files import file_digest
from reelrl.types import Message, Question

_VIDEO_HINT = re.compile(r"video|^(?:path|file_name|messages|conversations?)\b|^prompt.*content\.")
SMALL_BYTES = 4 << 20
_DEFAULT_COLUMNS = Columns(ColumnSettings())


@dataclass(frozen=True, slots=True)
class Block:
    """A Block is a set of rows from one data source and one row group. It is the unit of reading and shuffling."""

    shard: "Shard"
    source: str
    group: RowGroup
    rows: Sequence[int]  # row numbers in the shard, ascending
    counts: Mapping[int, int]  # the number of questions in each of the group's rows that holds several

    @property
    def questions(self) -> int:
        return sum(self.counts.get(row, 1) for row in self.rows) if self.counts else len(self.rows)

    @property
    def bytes(self) -> int:
        """Estimate the block's uncompressed size from its share of the row group."""
        return self.group.bytes * len(self.rows) // len(self.group.rows)


def read_records(blocks: Iterable[Block]) -> Iterator[tuple["Shard", int, Record]]:
    """Yield (shard, row number, record) for the blocks. Adjacent blocks of one row group are read in one pass."""
    for (shard, group), run in groupby(blocks, lambda block: (block.shard, block.group)):
        shard.verify()
        for number, record in shard.records(group, {row for block in run for row in block.rows}):
            yield shard, number, record


def read_blocks(blocks: Iterable[Block], keep_bad: bool = False) -> Iterator[Question]:
    """Yield the questions in the blocks. A bad row raises InputError, unless `keep_bad` asks for its placeholders."""
    for shard, number, record in read_records(blocks):
        try:
            yield from shard.questions(number, record)
        except InputError as error:
            if not keep_bad:
                raise
            yield from shard.placeholders(number, record, error)


def with_problem(question: Question, error: InputError) -> Question:
    """Return the question marked with its row's problem, so that it is skipped when its media are loaded."""
    return replace(question, problem=str(error).removeprefix(question.origin).lstrip(": "))


class Shard:
    """A Shard is one data file, which is opened lazily and checked against its manifest entry if it has one."""

    def __init__(
        self,
        path: Path,
        settings: DataSettings,
        locate: Locate,
        rewrite: Callable[[Question], Question] | None = None,
        entry: ShardEntry | None = None,
    ) -> None:
        self.path, self.entry, self.name = path, entry, str(path)
        self.first_row = 0  # the index of its first row, over all the files of its Dataset
        self._settings, self._locate, self._rewrite = settings, locate, rewrite

    @cached_property
    def raw_table(self) -> Table:
        """Open the file, whatever its columns are."""
        columns = self._columns()

        def role_of(name: str) -> str | None:
            """Let a column of Harbor tasks mark a header or a row, as a prompt does."""
            role = columns.role_of(name)
            return "prompt" if role == "task" or (not role and normalize_name(name) in TASK_COLUMNS) else role

        return open_table(self.path, self._settings, role_of)

    @cached_property
    def table(self) -> Table:
        """Open the file. Raise NotADataTable if it has no prompt column."""
        table = self.raw_table
        if self.entry and self.entry.rows != sum(len(group.rows) for group in table.groups):
            raise changed(self.path)
        if table.columns and not self.has_prompt_column:
            found = ", ".join(table.columns[:12])
            remedy = "name the question's in data.columns.prompt, or that of Harbor's task folders in data.columns.task"
            raise NotADataTable(f"{self.path} has no prompt column, only {found:.200}; {remedy}")
        return table

    @property
    def has_prompt_column(self) -> bool:
        present = self.raw_table.columns
        return any(map(partial(self._columns(present).needed_for, "prompt"), present))

    def _columns(self, present: list[str] | None = None) -> Columns:
        return Columns(self._settings.columns, present) if mapped_columns(self._settings.columns) else _DEFAULT_COLUMNS

    @cached_property
    def reader(self) -> RowReader:
        columns, source = self._columns(self.table.columns), self.entry.source if self.entry else NO_SOURCE
        settings = self._settings
        return RowReader(columns, self._locate, settings.split_pairs, self._rewrite, source, settings.limit_chars)

    @property
    def groups(self) -> list[RowGroup]:
        """Return the row groups. A small shard in a manifest counts as one, so that start-up need not open it."""
        entry = self.entry
        if entry and entry.size <= SMALL_BYTES and 0 < entry.rows <= GROUP_ROWS and self.path.suffix == ".parquet":
            return [RowGroup(None, range(entry.rows), entry.size)]
        return self.table.groups

    @property
    def rows(self) -> int:
        return sum(len(group.rows) for group in self.groups)

    @property
    def size(self) -> int:
        """Return the bytes that reading the shard costs."""
        return self.path.stat().st_size

    @cached_property
    def _actual_digest(self) -> str:
        return file_digest(self.path)

    @property
    def digest(self) -> str:
        """Return the file's SHA-256, from the manifest if there is one."""
        return self.entry.sha256 if self.entry else self._actual_digest

    def verify(self) -> None:
        """Raise InputError if the file's hash differs from its manifest entry."""
        if self.entry and self._actual_digest != self.entry.sha256:
            raise changed(self.path)

    def may_have_videos(self) -> bool:
        """Return False if Parquet's statistics rule out videos, so that image shards need not be read."""
        table = self.table
        if not isinstance(table, ParquetTable) or table.json_columns or self.reader.columns.mapped:
            return True
        return any(_VIDEO_HINT.search(normalize_name(leaf)) for leaf in table.filled_leaves())

    def records(self, group: RowGroup, wanted: Collection[int]) -> Iterator[tuple[int, Record]]:
        """Yield the wanted rows of a group, without the ignored columns."""
        return self.table.read(
            group, wanted, {c for c in self.table.columns if self.reader.columns.role_of(c) != "ignore"}
        )

    def questions(self, number: int, record: Record) -> list[Question]:
        """Convert one record to its questions. Errors name the file and the row."""
        origin = self._origin(number, record)
        if record.problem:
            raise InputError(f"{origin}: {record.problem}")
        questions = self.reader.questions(record.values, f"{self.digest[:8]}-{number}", origin, record.warnings)
        if self.entry and questions[0].source != self.entry.source:
            raise InputError(
                f"{origin}: its data_source is {questions[0].source}, but the manifest says {self.entry.source}; "
                "a shard in a manifest must hold one data source"
            )
        if self.entry and len(questions) > 1:
            raise InputError(
                f"{origin} holds several questions, but a manifest allows one per row; use `reelrl data import`"
            )
        return questions

    def placeholders(self, number: int, record: Record, error: InputError) -> list[Question]:
        """Return a question with the row's problem for each that was counted in its block, so the order is kept."""
        source, count = (self.entry.source, 1) if self.entry else self.reader.survey(record.values, self._has_pairs)
        origin, blank = self._origin(number, record), (Message("user", ()),)
        empty = Question(f"{self.digest[:8]}-{number}", source, blank, (), None, origin=origin)
        return [with_problem(empty, error)] * count

    def _origin(self, number: int, record: Record) -> str:
        return f"{self.name} row {number}" + (f" (line {record.line})" if record.line else "")

    @property
    def _has_pairs(self) -> bool:
        return self.reader.split_pairs and "conversations" in map(normalize_name, self.table.columns)

    def blocks(self) -> list[Block]:
        """Split the shard into blocks by row group, data source and size."""
        blocks = []
        for group in self.groups:
            by_source, counts = self._index_group(group)
            for source, rows in by_source.items():
                blocks += self.split(group, source, rows, counts)
        return blocks

    def split(self, group: RowGroup, source: str, rows: Sequence[int], counts: Mapping[int, int]) -> list[Block]:
        """Split some of a group's rows into blocks of bounded size."""
        size = max(1, min(GROUP_ROWS, GROUP_BYTES * len(group.rows) // max(1, group.bytes)))
        return [Block(self, source, group, rows[start : start + size], counts) for start in range(0, len(rows), size)]

    def _index_group(self, group: RowGroup) -> tuple[dict[str, Sequence[int]], dict[int, int]]:
        """Return the group's row numbers by data source, and the question counts of rows that hold several."""
        if self.entry:
            return {self.entry.source: group.rows}, {}
        has_pairs = self._has_pairs
        columns = [c for c in self.table.columns if self.reader.columns.needed_for("source", c)]
        if not columns and not has_pairs:
            return {self.reader.default_source: group.rows}, {}
        by_source: dict[str, array[int]] = defaultdict(lambda: array("q"))
        counts = {}
        for number, record in self.table.read(group, group.rows, None if has_pairs else columns):
            source, count = self.reader.survey(record.values, has_pairs)
            by_source[source].append(number)
            if count > 1:
                counts[number] = count
        return dict(by_source), counts
