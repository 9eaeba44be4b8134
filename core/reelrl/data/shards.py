"""Read and write one Parquet shard in bounded memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from reelrl.data.manifest import ShardEntry
from reelrl.data.rows import COLUMNS, NO_SOURCE, parse_row
from reelrl.errors import InputError, brief
from reelrl.files import atomic, file_digest
from reelrl.types import Question

BLOCK_BYTES = 16 << 20
BLOCK_ROWS = 1024
# Arrow can't build a nested column of over 2 GB, so a row group is never read in one piece.
READ_ROWS = 64


@dataclass(frozen=True)
class Block:
    """Rows of one source from one row group: the unit that is read, held and shuffled."""

    shard: "Shard"
    source: str
    row_group: int
    first_row: int  # of the row group, in the shard
    rows: Sequence[int]  # in the shard, rising


def read_blocks(blocks: Iterable[Block]) -> Iterator[Question]:
    """A row group can only be read from its start, so neighbouring blocks of one share a pass."""
    for (shard, row_group, start), run in groupby(blocks, lambda b: (b.shard, b.row_group, b.first_row)):
        shard.verify()
        wanted = {row for block in run for row in block.rows}
        last = max(wanted)
        with shard.open() as file:
            for batch in file.iter_batches(READ_ROWS, [row_group], _present(file, COLUMNS)):
                if numbers := [number for number in range(start, start + len(batch)) if number in wanted]:
                    rows = batch.take([number - start for number in numbers]).to_pylist()
                    yield from map(shard.question, numbers, rows)
                start += len(batch)
                if start > last:
                    break


@dataclass(eq=False)
class Shard:
    path: Path
    media_root: Path
    entry: ShardEntry | None = None  # what a manifest says of it

    @cached_property
    def _actual_digest(self) -> str:
        return file_digest(self.path)

    @property
    def digest(self) -> str:
        return self.entry.sha256 if self.entry else self._actual_digest

    def verify(self) -> None:
        if self._actual_digest != self.digest:
            raise changed(self.path)

    @contextmanager
    def open(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            remedy = "copy or write it again" if self.path.suffix == ".parquet" else "convert it to Parquet"
            raise InputError(f"{self.path} is not readable Parquet ({brief(error)}); {remedy}") from error

    def question(self, number: int, row: dict[str, Any]) -> Question:
        if self.entry and row.get("data_source") is None:
            row["data_source"] = self.entry.source
        origin = f"{self.path} row {number}"
        question = parse_row(row, fallback_id=f"{self.digest[:8]}-{number}", origin=origin, media_root=self.media_root)
        if self.entry and question.source != self.entry.source:
            raise InputError(
                f"{origin}: its data_source is {question.source}, but the manifest says {self.entry.source}; "
                "keep one source to a listed shard"
            )
        return question

    def blocks(self) -> list[Block]:
        blocks, first = [], 0
        with self.open() as file:
            if not _present(file, ["prompt", "messages"]):
                found = ", ".join(file.schema_arrow.names)
                raise InputError(f"{self.path} has no prompt column, only {found}; write it in verl's layout")
            for name in _present(file, ["image", "video"]):
                if not _present(file, [f"{name}s"]):
                    raise InputError(f"{self.path} has a column {name}, which the model would not see; name it {name}s")
            if self.entry and self.entry.rows != file.metadata.num_rows:
                raise changed(self.path)
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                size = max(1, min(BLOCK_ROWS, BLOCK_BYTES * group.num_rows // max(1, group.total_byte_size)))
                for source, rows in self._rows_by_source(file, index, range(first, first + group.num_rows)).items():
                    blocks += [Block(self, source, index, first, rows[i : i + size]) for i in range(0, len(rows), size)]
                first += group.num_rows
        return blocks

    def _rows_by_source(self, file: pq.ParquetFile, row_group: int, rows: range) -> dict[str, Sequence[int]]:
        if self.entry or not _present(file, ["data_source"]):
            return {self.entry.source if self.entry else NO_SOURCE: rows}
        found = defaultdict(list)
        for row, source in zip(rows, file.read_row_group(row_group, ["data_source"])[0].to_pylist(), strict=True):
            found[NO_SOURCE if source is None else str(source)].append(row)
        return dict(found)


def _present(file: pq.ParquetFile, columns: Iterable[str]) -> list[str]:
    return [column for column in columns if column in file.schema_arrow.names]


def changed(path: Path) -> InputError:
    return InputError(f"{path} differs from its entry in the manifest; copy it again, or update the manifest")


def write_shard(path: Path, rows: list[dict[str, Any]], schema: pa.Schema) -> None:
    """Write rows in row groups of about one block."""
    table = pa.Table.from_pylist(rows, schema)
    group_rows = max(1, min(BLOCK_ROWS, BLOCK_BYTES * len(rows) // max(1, table.nbytes)))
    with atomic(path) as scratch:
        pq.write_table(table, scratch, row_group_size=group_rows, compression="zstd")
