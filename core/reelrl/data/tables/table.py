"""What every format gives: numbered rows, in groups that can be read on their own."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from reelrl.errors import InputError

GROUP_BYTES = 16 << 20
GROUP_ROWS = 1024


class NotRows(InputError):
    """The file is readable, and holds something other than questions."""


@dataclass(frozen=True)
class Record:
    """One row as its file has it, or the reason why it can't be read."""

    values: dict[str, Any]
    line: int | None = None
    problem: str | None = None


@dataclass(frozen=True)
class RowGroup:
    index: int | None  # None for all of a Parquet file
    rows: range
    bytes: int  # uncompressed


class Table(Protocol):
    columns: list[str]
    groups: list[RowGroup]

    def read(
        self, group: RowGroup, wanted: Collection[int], columns: Collection[str] | None = None
    ) -> Iterator[tuple[int, Record]]:
        """The wanted rows of a group, rising, with these of their columns."""
        ...
