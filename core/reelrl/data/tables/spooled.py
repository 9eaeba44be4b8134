"""Give random access to JSON and CSV rows by spooling them to a temporary file."""

import pickle
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from tempfile import SpooledTemporaryFile, gettempdir

from reelrl.data.tables.table import GROUP_BYTES, GROUP_ROWS, Record, RowGroup
from reelrl.errors import ReelError

IN_MEMORY_BYTES = 4 << 20


class _Spool:
    """A _Spool is a temporary file that threads append to and read from. It is deleted with its last reference."""

    def __init__(self) -> None:
        self._file, self._lock = SpooledTemporaryFile(IN_MEMORY_BYTES), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> int:
        """Write to the end of the file, and return the offset of what was written."""
        try:
            with self._lock:
                offset = self._file.seek(0, 2)
                self._file.write(content)
                self._file.flush()
        except OSError as error:
            raise ReelError(
                f"{gettempdir()} can't hold a copy of the JSON and CSV rows ({error.strerror}); "
                "free some space there, or set TMPDIR to another folder"
            ) from error
        return offset

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


# All open tables share one spool, so that a data set of any number of files takes one file descriptor.
_spools: weakref.WeakValueDictionary[str, _Spool] = weakref.WeakValueDictionary()


class SpooledTable:
    """A SpooledTable consumes a stream of records once, and stores them in row groups that can be read in any order."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._spool = _spools.setdefault("shared", _Spool())
        self._offsets: list[int] = []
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
        first, packed = self.groups[-1].rows.stop if self.groups else 0, pickle.dumps(rows)
        self._offsets.append(self._spool.append(packed))
        self.groups.append(RowGroup(len(self.groups), range(first, first + len(rows)), len(packed)))

    def read(
        self, group: RowGroup, wanted: Collection[int], columns: Collection[str] | None = None
    ) -> Iterator[tuple[int, Record]]:
        rows = pickle.loads(self._spool.read(self._offsets[group.index or 0], group.bytes))
        for number, packed in zip(group.rows, rows, strict=True):
            if number in wanted:
                values, *rest = pickle.loads(packed)
                selected = {key: value for key, value in values.items() if columns is None or key in columns}
                yield number, Record(selected, *rest)


def _serialize(record: Record) -> bytes:
    # A row's size decides where blocks end, and so the order of training: a row without warnings stores none.
    fields = (record.values, record.line, record.problem)
    try:
        return pickle.dumps((*fields, record.warnings) if record.warnings else fields)
    except RecursionError:
        return _serialize(Record({}, record.line, "it is nested too deeply; flatten it"))
