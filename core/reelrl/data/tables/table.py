"""Define the interface of every file format: numbered rows, in groups that can be read independently."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from reelrl.errors import InputError

GROUP_BYTES = 16 << 20
GROUP_ROWS = 1024


class NotADataTable(InputError):
    """The file is readable, but does not hold questions."""


@dataclass(frozen=True)
class Record:
    """A Record holds one row's raw values, or the reason why the row can't be parsed."""

    values: dict[str, Any]
    line: int | None = None
    problem: str | None = None
    warnings: tuple[str, ...] = ()  # worded to follow "rows with"


@dataclass(frozen=True)
class RowGroup:
    """A RowGroup is a range of consecutive rows that can be read independently."""

    index: int | None  # None for all of a Parquet file
    rows: range
    bytes: int  # uncompressed


class Table(Protocol):
    """A Table is a data file with named columns, divided into row groups."""

    columns: list[str]
    groups: list[RowGroup]

    def read(
        self, group: RowGroup, wanted: Collection[int], columns: Collection[str] | None = None
    ) -> Iterator[tuple[int, Record]]:
        """Yield (row number, record) for the wanted rows of a group, in ascending order, with only these columns."""
        ...
