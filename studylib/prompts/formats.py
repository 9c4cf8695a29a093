"""Reads each file format as numbered records, with no conversion of values."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

MAX_SHEET_CELLS = 5_000_000
HEADER_SEARCH_ROWS = 50

type NumberedRows = list[tuple[int, Any]]


class TableError(ValueError):
    """A table cannot be read. The message gives the location and the remedy."""


@dataclass(frozen=True)
class InvalidCell:
    """A cell that is an error only if its column is used."""

    reason: str


@lru_cache(maxsize=4096, typed=True)
def normalize_name(name: object) -> str:
    """Column names match regardless of case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", str(name)).casefold())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def count_filled(cells: Iterable[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def count_names(cells: Iterable[Any], names: set[str]) -> int:
    return len(names.intersection(map(normalize_name, cells)))


def build_record(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in pairs:
        record[name] = InvalidCell("is the name of more than one column") if name in record else value
    return record


def read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding=encoding)
    except UnicodeError as error:
        raise TableError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or pass encoding=, such as 'cp1252'."
        ) from None


def drop_preamble(rows: NumberedRows, names: set[str] | None) -> NumberedRows:
    """Drop blank rows and, unless `names` is None, a title or metadata above the table.

    The header is the first row with two of the column `names`, or else with one. Without such a row, the
    table starts at the first row that fills most columns. A row as wide as the table is never dropped.
    """
    rows = [row for row in rows if count_filled(row[1])]
    if names is None or not rows:
        return rows
    widths = [count_filled(cells) for _, cells in rows[:HEADER_SEARCH_ROWS]]
    title_width = min(2, max(widths[-2:]) / 2)
    for name_count, min_width in ((2, 0), (1, title_width), (0, title_width)):
        for index, width in enumerate(widths[:4] if name_count == 1 else widths):  # one name may be data
            is_widest = max(widths[:index], default=0) < max(width, 3)
            if is_widest and width > min_width and count_names(rows[index][1], names) >= name_count:
                return rows[index:]
    return rows


def detect_separator(lines: Sequence[str], names: set[str]) -> str:
    """Return the separator that gives a header, or else that splits the most rows."""

    def score(separator: str) -> tuple[int, ...]:
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True)) or [[]]
        split_count = sum(len(cells) > 1 for cells in rows)
        return (
            max(count_names(cells, names) for cells in rows),
            split_count,
            separator == "\t",
            sum(map(len, rows)),
        )

    separator = max(",;\t|", key=score)
    has_one_column = score(separator)[0] < 2 and count_names((line.strip('"\n') for line in lines), names)
    return "\x1f" if has_one_column else separator


def has_columns(text: str, names: set[str]) -> bool:
    """Whether a text file is a table, and not a list with one item a line."""
    lines = text.strip().split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS]
    has_header = any(count_names(re.split("[,;|]", line.replace('"', "")), names) > 1 for line in lines)
    return has_header or normalize_name(lines[0]) in names or "\t" in lines[-1]


def holds_rows(cell: str, column_count: int) -> bool:
    """Whether a quoted TSV cell has a row's tabs on several lines. Tabs that indent a line are text."""
    return "\n" in cell and re.sub(r"\n\t+", "", cell).count("\t") >= column_count - 1 > 0


def read_delimited(path: Path, text: str, skip: int, names: set[str] | None, verbatim: bool) -> NumberedRows:
    """Rows are numbered as a spreadsheet shows them."""
    lines = io.StringIO(text).readlines()[skip:]
    if lines and re.fullmatch(r"sep=.\s*", lines[0]):  # a hint for Excel, which shows no row for it
        del lines[0]
    rows: NumberedRows = []
    start, has_prose_comma = 0, {}
    try:
        separator = detect_separator(lines[:HEADER_SEARCH_ROWS], names or set())
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=not verbatim, strict=True)
        for number, cells in enumerate(reader, skip + 1):
            if separator == "\t" and any(holds_rows(cell, len(cells)) for cell in cells):
                raise csv.Error("a quote joins this row to the next")
            rows.append((number, cells))
            unquoted = "".join("".join(lines[start : reader.line_num]).split('"')[::2])
            start, has_prose_comma[number] = reader.line_num, separator == "," and ", " in unquoted
    except csv.Error as error:
        raise TableError(
            f"{path}, row {skip + len(rows) + 1}: {error}. A cell that holds a quote must be enclosed in "
            'quotes, with its own doubled: "Say ""yes""".'
        ) from None
    rows = drop_preamble(rows, names)
    min_length = min((len(cells) for _, cells in rows), default=0)
    for number, cells in rows:  # `build_records` refuses a row that is longer than the header
        if (
            min_length < len(cells) <= len(rows[0][1])
            and has_prose_comma[number] > has_prose_comma[rows[0][0]]
        ):
            raise TableError(
                f"{path}, row {number} has more cells than others, and a comma outside quotes. Put quotes around "
                "a cell that holds a comma, or give all rows the same number of cells."
            )
    return rows


def select_sheet(path: Path, book: Any, name: str | None, names: set[str]) -> Any:
    """Return the sheet `name`, or else the visible sheet that has a header, or the first that has a table."""
    if name is not None:
        if name not in book.sheetnames:
            raise TableError(f"{path} has no sheet {name!r}, only {book.sheetnames}.")
        return book[name]
    scores = {}
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        rows = list(islice(sheet.values, HEADER_SEARCH_ROWS)) or [()]
        scores[sheet.title] = max(
            (min(count_names(row, names), 2), min(count_filled(row), 3)) for row in rows
        )
    if len(titles := [title for title, score in scores.items() if score[0] == 2]) > 1:
        raise TableError(f"{path} has a table on each of the sheets {titles}. Choose one with sheet=.")
    return book[max(scores, key=scores.__getitem__, default=book.sheetnames[0])]


def read_workbook(path: Path, sheet_name: str | None, skip: int, names: set[str] | None) -> NumberedRows:
    """A merged cell counts for every row that it spans."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except (BadZipFile, KeyError, ParseError) as error:
        raise TableError(f"{path} is empty, damaged or not an xlsx workbook ({error}).") from None
    sheet = select_sheet(path, book, sheet_name, names or set())
    if sheet.max_row * sheet.max_column > MAX_SHEET_CELLS:
        raise TableError(f"{path} spans {sheet.dimensions}, over {MAX_SHEET_CELLS:,} cells. Save it as CSV.")
    rows = [[format_cell(cell) for cell in row] for row in sheet.iter_rows()]
    with closing(openpyxl.load_workbook(path, read_only=True)) as formulas:
        for cell in chain.from_iterable(formulas[sheet.title].iter_rows()):
            stored = sheet[cell.coordinate] if cell.data_type == "f" else None
            if stored and stored.value is None and stored.data_type == "n":
                reason = "holds a formula that was never calculated. Open and save the file in a spreadsheet"
                rows[cell.row - 1][cell.column - 1] = InvalidCell(reason)
    for span in sheet.merged_cells.ranges:
        for row in rows[span.min_row : span.max_row]:
            row[span.min_col - 1] = rows[span.min_row - 1][span.min_col - 1]
    return drop_preamble(list(enumerate(rows, 1))[skip:], names)


def format_cell(cell: Any) -> str | InvalidCell:
    """A spreadsheet stores 50% as 0.5 and 1/2 as a date, so a formatted value is not the text typed."""
    value, style = cell.value, cell.number_format
    if cell.data_type == "e":
        return InvalidCell(f"holds the spreadsheet error {value}")
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if not cell.is_date and (style in ("General", "@") or (style == "0" and value == int(value))):
        return f"{value:.15g}"
    return InvalidCell(f"holds {value} shown as {style!r}. Format the column as Text and type it again")


def build_records(
    path: Path, rows: NumberedRows, header: Sequence[str] | None, verbatim: bool
) -> Iterator[tuple[int, Any]]:
    """Key each row by `header`, or else by the first row, which concatenated files repeat."""
    if header is None and rows:
        header = [str(cell).strip() for cell in rows[0][1]]
        rows = [row for row in rows[1:] if row[1] != rows[0][1] or len(header) == 1]
    header = list(header or ())
    for number, cells in rows:
        if len(cells) > len(header):
            raise TableError(
                f"{path}, row {number} has {len(cells)} cells, but the columns are {header[:30]}. Put "
                "quotes around a cell that holds the separator, or pass skip= for rows above the header."
            )
        cells = [cell.strip(" ") if isinstance(cell, str) and not verbatim else cell for cell in cells]
        yield (
            number,
            build_record(pair for pair in zip(header, cells + [""] * len(header), strict=False) if pair[0]),
        )


def read_json(path: Path, text: str, field: str | None, names: set[str]) -> NumberedRows:
    """Read one document, numbered by item, or one value a line, numbered by line. 1.10 stays "1.10"."""
    decoder, end, rows = json.JSONDecoder(parse_float=str, object_pairs_hook=build_record), 0, []
    try:
        start, line, non_space = 0, 1, re.compile(r"\S")
        while match := non_space.search(text, end):
            line, start = line + text.count("\n", start, match.start()), match.start()
            value, end = decoder.raw_decode(text, start)
            rows.append((line, value))
    except (ValueError, RecursionError) as error:
        raise TableError(
            f"{path}: {error}. Expected a JSON array of objects, or one object a line."
        ) from None
    return list(enumerate(unwrap_rows(path, rows[0][1], field, names), 1)) if len(rows) == 1 else rows


def unwrap_rows(path: Path, value: Any, field: str | None, names: set[str]) -> list[Any]:
    """Return the rows of a JSON document: an array, an object that wraps one, pandas's layouts, or one row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if {"columns", "data"} <= value.keys() and all(isinstance(row, list) for row in value["data"]):
        return [build_record(zip(value["columns"], row, strict=True)) for row in value["data"]]
    if value and field is None and all(isinstance(item, list | dict) for item in value.values()):
        columns = {k: v if isinstance(v, dict) else dict(enumerate(v)) for k, v in value.items()}
        if count_names(value, names) and len({tuple(column) for column in columns.values()}) == 1:
            return [{k: column[i] for k, column in columns.items()} for i in next(iter(columns.values()))]
        if all(count_names(row, names) for row in columns.values()):
            return list(value.values())
    nested = {k: v for k, v in value.items() if isinstance(v, list | dict) and not count_names([k], names)}
    arrays = [k for k, v in nested.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if count_names(value, names):  # `value` is itself a row, unless its array has more of the column names
        arrays = [k for k in arrays if count_names(value[k][0], names) >= count_names(value, names - {"id"})]
    fields = [field] if field else arrays or ([] if count_names(value, names) else list(nested))
    if len(fields) > 1 or (field and field not in value):
        raise TableError(
            f"{path} has the fields {list(nested)[:30]}. Choose the one with the rows with sheet=."
        )
    if not fields:
        return [value]
    shared = {k: v for k, v in value.items() if k != "id" and isinstance(v, str) and count_names([k], names)}
    return [
        shared | row if isinstance(row, dict) else row
        for row in unwrap_rows(path, value[fields[0]], None, names)
    ]
