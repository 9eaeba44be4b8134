"""Detect a data file's format, and open it as a Table."""

import gzip
import io
import zlib
from collections.abc import Callable
from pathlib import Path

from reelrl.config.schema import DataSettings
from reelrl.data.tables.csv_rows import read_csv_rows
from reelrl.data.tables.json_rows import read_json_rows
from reelrl.data.tables.parquet import ParquetTable
from reelrl.data.tables.spooled import SpooledTable
from reelrl.data.tables.table import Table
from reelrl.errors import InputError, brief
from reelrl.files import text_encoding

_JSON, _CSV = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_NOT_TABLES = {
    b"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
    b"PK\x03\x04": "is a workbook or a zip archive; save it as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "is a workbook; save it as CSV UTF-8",
    b"\xff\xff\xff\xff": "is an Arrow file; save it with `to_parquet`",
}


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    """Return whether a path has the extension of a supported format, gzipped or not."""
    return _suffix(path) in (".parquet", *_JSON, *_CSV)


def open_table(path: Path, settings: DataSettings, role_of: Callable[[str], str | None]) -> Table:
    """Open a file as Parquet, JSON or CSV, going by its first bytes and its extension."""
    with path.open("rb") as file:
        start = file.read(32)
    for mark, problem in _NOT_TABLES.items():
        if start.startswith(mark):
            raise InputError(f"{path} {problem}")
    if start.startswith(b"PAR1") or _suffix(path) == ".parquet":
        return ParquetTable(path)
    try:
        with gzip.open(path) if start.startswith(b"\x1f\x8b") else path.open("rb") as source:
            encoding = text_encoding(source.read(4), settings.encoding)
            source.seek(0)
            text = io.TextIOWrapper(source, encoding)
            is_json = _suffix(path) in _JSON or (_suffix(path) not in _CSV and text.read(99).lstrip()[:1] in ("[", "{"))
            text.seek(0)
            if is_json:
                return SpooledTable(read_json_rows(text, str(path), lambda name: role_of(name) == "prompt"))
            return SpooledTable(read_csv_rows(text, str(path), role_of, settings.decimal_mark))
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.start].decode("ascii", "ignore").split("\n")[-1]
        raise InputError(
            f"{path} is not {error.encoding.upper()} text (after {near!r}); save it as UTF-8, "
            "or name its encoding, such as data.encoding=cp1252 or gbk"
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} can't be unpacked ({brief(error)}); copy it again") from error
