"""Files, DataFrames and datasets as rows of text with their source locations."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from numbers import Number
from pathlib import Path
from string import Formatter, ascii_uppercase
from typing import Any

from studylib.prompts import formats
from studylib.prompts.formats import InvalidCell, TableError, is_blank, normalize_name
from studylib.prompts.prompt import MAX_PROMPTS

MAX_FILE_BYTES = 2**29
BOOLEANS = {"yes": True, "y": True, "true": True, "1": True, "1.0": True}
BOOLEANS |= {"no": False, "n": False, "false": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Row:
    """`cells` is keyed by normalized column name. With `verbatim`, text is not normalized."""

    source: str
    number: int
    cells: Mapping[str, Any]
    verbatim: bool = False

    def error(self, column: str | None, problem: str) -> TableError:
        location = "" if column is None else f", column {column!r}"
        return TableError(f"{self.source}, row {self.number}{location}: {problem.rstrip('.')}.")

    def value(self, column: str | None) -> Any:
        """The cell, or None if there is none. A dotted `column`, such as "question.stem", is a nested field."""
        name = normalize_name(column or "")
        root, *fields = [name] if name in self.cells else name.split(".")
        value = self.cells.get(root) if column else None
        for field in fields:
            value = dict(enumerate(value)) if isinstance(value, list) else value
            items = value.items() if isinstance(value, Mapping) else ()
            value = next((item for key, item in items if normalize_name(key) == field), None)
        if isinstance(value, InvalidCell):
            raise self.error(column, value.reason)
        return value

    def get(self, column: str | None) -> str:
        """The cell's text, or "" if it is blank or there is no such column."""
        value = self.value(column)
        return "" if is_blank(value) else self.to_text(value, column)

    def text(self, column: str) -> str:
        """The text of a cell that must be filled."""
        return self.to_text(self.value(column), column)

    def to_text(self, value: Any, column: str | None, *, trim: bool = True) -> str:
        """Accents are composed and no-break spaces made plain: they look alike but give other tokens."""
        if is_blank(value):
            raise self.error(column, "is empty")
        if not isinstance(value, str | Number):
            raise self.error(column, f"should be text, not {value!r:.60}")
        text = str(value)
        if self.verbatim:
            return text
        if control := re.search(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]", text):
            raise self.error(column, f"holds the character {control[0]!r}. Remove it, or pass verbatim=True")
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
        return text.strip(" ") if trim else text

    def truth(self, column: str) -> bool:
        text = self.text(column)
        if (truth := BOOLEANS.get(text.strip().casefold())) is None:
            raise self.error(column, f"should be yes or no, true or false, or 1 or 0, not {text!r}")
        return truth

    def image(self, column: str, directory: Path) -> Any:
        """The path of a file that exists, or the cell itself if it holds an image."""
        value = self.value(column)
        if is_blank(value):
            raise self.error(column, "is empty")
        if isinstance(value, Mapping | list | bytes):
            raise self.error(column, f"should be one path or one image, not {value!r:.60}")
        if not isinstance(value, str | Number | os.PathLike):
            return value
        path = (directory / str(value).strip().replace("\\", "/")).absolute()
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            raise self.error(column, f"there is no image {path}. If it lies elsewhere, pass images=DIRECTORY")
        return path

    def fill_template(self, template: str, **given: str) -> str:
        """The template with each {name} replaced by what is `given`, or else by that column's text."""
        parts, pieces = [], list(Formatter().parse(template))
        if all(name is None for _, name, _, _ in pieces):
            raise TableError(
                f"The template {template!r} makes all prompts alike. Put {{{next(iter(given))}}} in it."
            )
        for literal, name, _, _ in pieces:
            if name is not None and name not in given and self.value(name) is None:
                raise self.error(name, f"is named in the template but is neither a column nor in {[*given]}")
            parts += [literal, "" if name is None else given.get(name) or self.text(name)]
        return "".join(parts)


@dataclass(frozen=True)
class Table:
    """`folder` is where the table's relative paths start."""

    source: str
    folder: Path
    columns: tuple[str, ...]
    rows: tuple[Row, ...]

    def find(self, *names: str) -> str | None:
        """The first of these names that is a column, as the table spells it."""
        spelling = {normalize_name(column): column for column in self.columns}
        for name in names:
            if normalize_name(name) in spelling or ("." in name and self.rows[0].value(name) is not None):
                return spelling.get(normalize_name(name), name)
        return None

    def column(self, *names: str) -> str:
        """As `find`, for a column that must be there."""
        if (column := self.find(*names)) is None:
            raise self.missing_error(f"column {names[0]!r}")
        return column

    def check_label_spelling(self, column: str | None) -> None:
        """Refuses labels such as 1 and 1.0 in one column: read as text, they would split a group in two."""
        first: dict[str, Row] = {}
        for row in self.rows:
            label = row.get(column)
            other = first.setdefault(re.sub(r"(?<=\d)\.0+$", "", unicodedata.normalize("NFKC", label)), row)
            if label != other.get(column) and not row.verbatim:
                problem = f"{label!r} looks like {other.get(column)!r} in row {other.number}"
                raise row.error(column, f"{problem}. Spell them alike, or pass verbatim=True if they differ")

    def missing_error(self, what: str) -> TableError:
        return TableError(
            f"{self.source} has no {what}: its columns are {[c[:40] for c in self.columns[:30]]}. Map other "
            "names with columns=. If these are not the column names, pass skip= (the rows above them), "
            "names= (if there are none) or sheet=."
        )

    def resolve_roles(
        self,
        defaults: Mapping[str, Sequence[str]],
        chosen: Mapping[str, Any] | None,
        lists: Sequence[str] = (),
    ) -> dict[str, Any]:
        """The column for each role: the user's choice (a name, a list or None), or else a default name."""
        chosen = chosen or {}
        if unknown := [role for role in chosen if role not in defaults]:
            raise TableError(f"columns= maps a role to your column. {unknown} are not among {[*defaults]}.")
        roles: dict[str, Any] = {}
        for role, name in chosen.items():
            many = isinstance(name, list | tuple)
            if many and role not in lists:
                raise TableError(f"columns= takes one column for {role!r}, not {name}.")
            roles[role] = [self.column(n) for n in name] if many else name and self.column(name)
        taken = {
            normalize_name(n)
            for name in roles.values()
            for n in (name if isinstance(name, list) else [name])
            if n
        }
        free = {
            role: [name for name in names if normalize_name(name) not in taken]
            for role, names in defaults.items()
        }
        return {role: self.find(*names) for role, names in free.items()} | roles


def collect_names(defaults: Mapping[str, Sequence[str]], chosen: Mapping[str, Any] | None) -> set[str]:
    """The normalized column names that identify a header."""
    groups = [[name] if isinstance(name, str) else name or [] for name in (chosen or {}).values()]
    return {normalize_name(name.split(".")[0]) for group in (*defaults.values(), *groups) for name in group}


def read_table(
    source: Any,
    *,
    names: Sequence[str] | None = None,
    skip: int = 0,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
    verbatim: bool = False,
    expected_names: Iterable[str] = (),
) -> Table:
    """Read CSV, TSV, xlsx, JSON or JSON Lines, a DataFrame, or any iterable of dicts, such as a dataset.

    `names` are the columns of a file that has no header, and `skip` counts rows above the table. `sheet`
    is a worksheet or a JSON object's field. `expected_names` are column names that identify the header.
    """
    records: Iterable[tuple[int, Any]]
    if isinstance(source, str | os.PathLike):
        path, expected = Path(source).expanduser(), set(map(normalize_name, expected_names))
        name, directory, suffix = str(path), path.parent, path.suffix.lower()
        if suffix not in (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".json", ".jsonl", ".ndjson"):
            raise TableError(f"{path} is not a .csv, .tsv, .txt, .xlsx, .json or .jsonl file.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise TableError(f"{path} exceeds the limit of {MAX_FILE_BYTES >> 20} MiB. Split it.")
        text = "" if suffix.startswith(".xls") else formats.read_text(path, encoding)
        header_names = None if names else expected
        if "json" in suffix:
            records = formats.read_json(path, text, sheet, expected)
        elif suffix == ".txt" and expected and not (names or formats.has_columns(text, expected)):
            records = [(n, line) for n, line in enumerate(text.split("\n"), 1) if n > skip and line.strip()]
        else:
            if suffix.startswith(".xls"):
                cells = formats.read_workbook(path, sheet, skip, header_names)
            else:
                cells = formats.read_delimited(path, text, skip, header_names, verbatim)
            if cells and "options" in expected and not names:
                names = infer_option_header(cells[0][1], expected)
            records = formats.build_records(path, cells, names, verbatim)
    else:
        name, directory = f"The {type(source).__name__}", Path()
        if isinstance(source, Mapping):
            raise TableError(f"{name} has the keys {[*source][:10]}. Pass one split, or a list of rows.")
        if hasattr(source, "notna"):
            source = source.astype(object).where(source.notna(), None)
            source = source.to_dict("records") if source.ndim == 2 else source
        records = enumerate(source, 1)

    if len(records := list(islice(records, MAX_PROMPTS + 1))) > MAX_PROMPTS:
        raise TableError(f"{name} exceeds the limit of {MAX_PROMPTS:,} rows. Split it.")
    columns: dict[str, str] = {}
    rows = []
    for number, record in records:
        record = {"text": record} if isinstance(record, str) and isinstance(records[0][1], str) else record
        if not isinstance(record, Mapping):
            raise TableError(f"{name}, row {number}: should be an object with fields, not {record!r:.60}.")
        keys = [normalize_name(column) for column in record]
        columns.update((k, str(c).strip()) for k, c in zip(keys, record, strict=True) if k not in columns)
        rows.append(
            Row(name, number, formats.build_record(zip(keys, record.values(), strict=True)), verbatim)
        )
    if not rows:
        raise TableError(f"{name} has no rows of data.")
    return Table(name, directory, tuple(columns.values()), tuple(rows))


def infer_option_header(cells: Sequence[Any], expected: set[str]) -> list[str] | None:
    """The header for MMLU's layout, whose first row is already a question, its options and a letter."""
    padding = [""] * len(list(takewhile(is_blank, reversed(cells))))
    cells = cells[: len(cells) - len(padding)]
    letters = list(ascii_uppercase[: len(cells[2:])])
    has_names = formats.count_names(cells, expected) > 1 and "A" in map(str, cells[:-1])
    if len(letters) < 2 or str(cells[-1]).strip() not in letters or has_names:
        return None
    return ["question", *letters, "answer", *padding]
