"""Give random access to JSON and CSV rows by spooling them to a temporary file."""

import pickle
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from tempfile import SpooledTemporaryFile

from reelrl.data.tables.table import GROUP_BYTES, GROUP_ROWS, Record, RowGroup

IN_MEMORY_BYTES = 256 << 10


class SpooledTable:
    """A SpooledTable consumes a stream of records once, and stores them in row groups that can be read in any order."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._file, self._lock = SpooledTemporaryFile(IN_MEMORY_BYTES), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = [0]
        self.groups: list[RowGroup] = []
        columns: dict[str, None] = {}
        pending: list[bytes] = []
        size = 0
        for record in records:
            columns |= dict.fromkeys(record.values)
            pending.append(_serialize(record))
            if (size := size + len(pending[-1])) >= GROUP_BYTES or len(pending) == GROUP_ROWS:
                self._add(pending)
                pending, size = [], 0
        if pending:
            self._add(pending)
        self.columns = list(columns)

    def _add(self, rows: list[bytes]) -> None:
        first, size = self.groups[-1].rows.stop if self.groups else 0, self._file.write(pickle.dumps(rows))
        self.groups.append(RowGroup(len(self.groups), range(first, first + len(rows)), size))
        self._offsets.append(self._offsets[-1] + size)

    def read(
        self, group: RowGroup, wanted: Collection[int], columns: Collection[str] | None = None
    ) -> Iterator[tuple[int, Record]]:
        with self._lock:
            self._file.seek(self._offsets[group.index or 0])
            rows = pickle.loads(self._file.read(group.bytes))
        for number, packed in zip(group.rows, rows, strict=True):
            if number in wanted:
                values, line, problem = pickle.loads(packed)
                selected = {key: value for key, value in values.items() if columns is None or key in columns}
                yield number, Record(selected, line, problem)


def _serialize(record: Record) -> bytes:
    try:
        return pickle.dumps((record.values, record.line, record.problem))
    except RecursionError:
        return _serialize(Record({}, record.line, "it is nested too deeply; flatten it"))
