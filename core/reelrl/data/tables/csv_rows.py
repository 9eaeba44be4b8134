"""Stream the rows of a CSV or TSV file, tolerating the quirks of spreadsheet exports. Every cell stays text."""

import csv
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Final, TextIO

from reelrl.data.tables.table import Record
from reelrl.errors import InputError, brief

SEPARATORS = ",;\t|"
HEADER_WITHIN = 30  # lines
_DECIMAL_COMMA = re.compile(r"-?(?:\d+|\d{1,3}(?:[.\s]\d{3})+),\d+")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+")
_PANDAS_UNNAMED = re.compile(r"Unnamed: \d+(?:\.\d+)?")
_MERGED_ROWS = "a quoted cell that spans lines with tabs, which may be several rows; if so, give each row all its tabs"
log = logging.getLogger(__name__)
csv.field_size_limit(2**31 - 1)  # a cell may hold an image


def read_csv_rows(
    file: TextIO, name: str, role_of: Callable[[str], str | None], decimal_mark: str | None
) -> Iterator[Record]:
    """Yield a file's records. `role_of` recognizes column names, which tells the header from title lines above it."""
    header_line, separator = _find_header(list(islice(file, HEADER_WITHIN)), role_of)
    file.seek(0)
    is_plain = separator == "\t" and _is_plain_tsv(islice(file, header_line, None))
    file.seek(0)
    if titles := [line for line in islice(file, header_line) if re.search(r"\w", line) and not line.startswith("sep=")]:
        log.info(f"{name}: the header is line {header_line + 1}; skipped above it: {titles[0].strip():.60}")
    header: list[str] = []
    for line, cells, lines in _cells(file, name, separator, header_line, is_plain):
        if not header:
            header = cells
            if duplicates := [column for column in header if column and header.count(column) > 1]:
                raise InputError(f"{name} line {line} has the column {duplicates[0]} twice; rename one")
            answers = [column for column in header if role_of(column) == "answer"]
            unnamed = [i for i, column in enumerate(header) if not column or _PANDAS_UNNAMED.fullmatch(column)]
        elif len(cells) > len(header) or len(cells) == 1 < len(header):
            found = f"{len(cells)} filled cell{'s' * (len(cells) > 1)}, and the header has {len(header)}"
            yield Record({}, line, f"it has {found}; complete it, and put a text that holds {separator!r} in quotes")
        elif cells != header:  # concatenated files repeat the header
            values = {column: cell or None for column, cell in zip(header, cells, strict=False) if column}
            values = dict.fromkeys(filter(None, header)) | values
            record = _apply_decimal_mark(values, line, answers, separator, decimal_mark)
            warnings = tuple(_warnings(cells, unnamed, lines if separator == "\t" else []))
            yield replace(record, warnings=warnings) if warnings else record


def _warnings(cells: list[str], unnamed: list[int], tsv_lines: list[str]) -> Iterator[str]:
    for index in unnamed:
        is_row_number = index == unnamed.index(index) and index < len(cells) and cells[index].isdigit()  # from pandas
        if index < len(cells) and cells[index] and not is_row_number:
            yield f"a filled cell in column {index + 1}, which has no name, so the model never sees it; name the column"
    has_tabs_throughout = len(tsv_lines) > 1 and all("\t" in line for line in tsv_lines)
    if has_tabs_throughout and any("\t" in cell and "\n" in cell for cell in cells):
        yield _MERGED_ROWS


def _find_header(lines: list[str], role_of: Callable[[str], str | None]) -> tuple[int, str]:
    """Return the line index and separator that give the most known columns, or else the most columns in line one."""
    scores = {(0, SEPARATORS[0]): (0, 0, 0)}
    for number, line in enumerate(lines):
        for separator in SEPARATORS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                roles = set(map(role_of, cells)) - {None}
                scores[number, separator] = (len(roles) * ("prompt" in roles), -number, len(cells))
    return max(scores, key=scores.__getitem__)


def _parse(lines: Iterable[str], separator: str, is_plain: bool = False) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each row's cells, and the lines that they were read from."""
    taken: list[str] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line.removeprefix("\ufeff"))
            yield taken[-1]

    quoting: Final = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    for row in csv.reader(take(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True):
        yield row, taken.copy()
        taken.clear()


def _is_plain_tsv(lines: Iterable[str]) -> bool:
    """Return whether quotes are ordinary text in a tab-separated file, going by the first row that tells.

    Excel and pandas quote cells as in CSV. Most other programs only join the cells with tabs.
    """
    rows = _parse(lines, "\t")
    try:
        header, header_lines = next(rows, ([], [""]))
        if header_lines[0].lstrip().startswith('"'):
            return False
        for cells, taken in rows:
            if any("\t" in cell or "\n" in cell for cell in cells):
                return all(line.count("\t") == len(header) - 1 for line in taken if line.strip())
            if any('"' in cell and '"{}"'.format(cell.replace('"', '""')) in taken[0] for cell in cells):
                return False
    except csv.Error:
        return True
    return False


def _cells(
    file: TextIO, name: str, separator: str, header_line: int, is_plain: bool
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield (line number, cells, lines) for each non-blank row, without trailing empty cells."""
    line = header_line + 1
    try:
        for row, lines in _parse(file, separator, is_plain):
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and cells != ["```"]:
                yield line, cells, lines
            line += len(lines)
    except csv.Error as error:
        raise InputError(
            f'{name} line {line} is not valid CSV ({brief(error)}); close its quotes, and write a quote inside as ""'
        ) from error


def _apply_decimal_mark(
    values: dict[str, str | None], line: int, answers: list[str], separator: str, decimal_mark: str | None
) -> Record:
    """Build a record, applying `decimal_mark` to its answers.

    Spreadsheets separate by semicolons where the comma marks decimals. There, 1,5 may be a number or a list, so it is
    refused unless `decimal_mark` is set.
    """
    for column in answers:
        if (text := values[column]) and (_DECIMAL_COMMA.fullmatch(text) or _GROUPED.fullmatch(text)):
            if decimal_mark == ",":
                values[column] = re.sub(r"[.\s]", "", text).replace(",", ".")
            elif not decimal_mark and separator == ";" and "," in text:
                remedy = "set data.decimal_mark=, to read it as a number, or data.decimal_mark=. to keep it as it is"
                return Record(values, line, f"its {column} {text} may have a decimal comma; {remedy}")
    return Record(values, line)
