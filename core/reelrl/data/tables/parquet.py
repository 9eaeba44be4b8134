"""Read Parquet files in bounded memory."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from reelrl.data.tables.table import Record, RowGroup
from reelrl.errors import InputError, brief

# Arrow can't build a nested column of over 2 GB, so a row group is never read in one piece.
READ_ROWS = 64


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file for streaming, and turn any read error into an InputError."""
    try:
        with path.open("rb") as source, pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not readable Parquet ({brief(error)}); copy or write it again") from error


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """Return the label names of each ClassLabel column, which `datasets` stores in the schema's metadata."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {name: f for name, f in features.items() if isinstance(f, dict) and f.get("_type") == "ClassLabel"}
        return {name: dict(enumerate(feature["names"])) for name, feature in labels.items()}
    return {}


def _holds_json(kind: pa.DataType) -> bool:
    """Return whether a type is Arrow's JSON, or has it at any depth. `datasets` stores mixed types that way."""
    return isinstance(kind, pa.JsonType) or any(_holds_json(kind.field(i).type) for i in range(kind.num_fields))


def _decode_json(value: Any, kind: pa.DataType) -> Any:
    """Parse the parts of a value that have Arrow's JSON type, which pyarrow returns as text."""
    if value is None or not _holds_json(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _decode_json(value[field.name], field.type) for field in kind}
    if pa.types.is_map(kind):
        return {key: _decode_json(item, kind.item_type) for key, item in value.items()}
    return [_decode_json(item, kind.value_type) for item in value]


class ParquetTable:
    """A ParquetTable reads the row groups of a Parquet file in small batches."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.groups: list[RowGroup] = []
        with open_parquet(path) as file:
            self.columns, self._class_names, first = file.schema_arrow.names, _class_names(file.schema_arrow), 0
            self.json_columns = {field.name: field.type for field in file.schema_arrow if _holds_json(field.type)}
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                self.groups.append(RowGroup(index, range(first, first + group.num_rows), group.total_byte_size))
                first += group.num_rows

    def _record(self, values: dict[str, Any]) -> Record:
        for column, names in self._class_names.items():
            if isinstance(values.get(column), int):
                values[column] = names.get(values[column])
        for column in self.json_columns.keys() & values.keys():
            try:
                values[column] = _decode_json(values[column], self.json_columns[column])
            except (ValueError, RecursionError) as error:
                return Record({}, problem=f"its {column} is typed as JSON, and is not ({brief(error)}); correct it")
        return Record(values)

    def filled_leaves(self) -> set[str]:
        """Return the dotted paths of all leaf fields, except those whose statistics show only nulls."""
        with open_parquet(self._path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
            return {c.path_in_schema for c in chunks if not c.is_stats_set or c.statistics.null_count != c.num_values}

    def read(
        self, group: RowGroup, wanted: Collection[int], columns: Collection[str] | None = None
    ) -> Iterator[tuple[int, Record]]:
        start, last = group.rows.start, max(wanted, default=-1)
        names = None if columns is None else [name for name in self.columns if name in columns]
        with open_parquet(self._path) as file:
            for batch in file.iter_batches(
                READ_ROWS, None if group.index is None else [group.index], names, use_threads=False
            ):
                if numbers := [number for number in range(start, start + len(batch)) if number in wanted]:
                    selected = (
                        batch if len(numbers) == len(batch) else batch.take([number - start for number in numbers])
                    )
                    yield from zip(numbers, map(self._record, selected.to_pylist(maps_as_pydicts="lossy")), strict=True)
                start += len(batch)
                if start > last:
                    break
