"""Rows with their places, from a file, a list or a typed table. A file's suffix or `format` says how it is read."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from refzoo.display.terminal import inert_line
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import RefzooError, blame, require

from .fields import COLUMN_ADVICE, Columns, Fields, checked_columns, column_name, row_of, under_our_names
from .frames import Frame, frame_of, parquet_frame
from .records import (
    STANDARD_INPUT,
    Record,
    first_filled,
    json_or_error,
    json_records,
    line_records,
    require_utf8,
    text_lines,
)
from .tables import DELIMITERS, TITLE_LINES, Shapes, find_header, table_records

T = TypeVar("T")
SUFFIXES = {
    "text": (".txt", ".md", ".text", ".raw"),
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
}
FORMATS = {suffix: form for form, suffixes in SUFFIXES.items() for suffix in suffixes}
FORMAT_ADVICE = f"give --format (in Python, format=), one of {', '.join(SUFFIXES)}"
NOT_READ = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".gz", ".zst", ".zip")
LISTED = 20  # rows or names in one message


class Reading(NamedTuple):
    """What the user has said of the data."""

    columns: Columns | None = None
    format: str | None = None


class Rows(NamedTuple):
    name: str
    folder: Path  # what the paths in a row are relative to
    unit: str  # what a record's number counts
    records: Iterable[Record]  # They are read as they are asked for, and so only once, until `listed`.
    classes: Sequence[str] = ()  # the labels that a `ClassLabel` declares
    format: str | None = None  # None for data that is no file
    mapped: Sequence[str] = ()  # the fields that the user has named a column for

    def listed(self) -> "Rows":
        return self._replace(records=list(self.records))

    def parse(self, parse_row: Callable[[Fields, str], Iterable[T]], names_unused: bool = True) -> list[T]:
        """Every row is checked, and the bad ones are reported together. `parse_row` also gets the row's place."""
        examples: list[T] = []
        faults = []
        unused: dict[str, None] = {}
        count = 0
        for number, row in self.records:
            if isinstance(row, Mapping) and not row:
                continue
            count += 1
            try:
                fields = fields_of(row)
                examples += parse_row(fields, f"{self.unit} {number}")
                unused |= fields.unused
            except RefzooError as error:
                faults.append(f"\n  {self.unit} {number}: {error}")
        if faults:
            more = "\n  …" if len(faults) > LISTED else ""
            raise RefzooError(f"{self.name}: {len(faults)} of {count} rows are bad:{''.join(faults[:LISTED])}{more}")
        require(examples, f"{self.name}: there are no rows")
        if names_unused:
            self.report_unused(unused)
        return examples

    def report_unused(self, names: Collection[str]) -> None:
        # A weight is for training alone, and its column serves the validation rows too.
        unread = [name for name in names if name in self.mapped and name != "weight"]
        require(not unread, f"{self.name}: a column is given for {some_of(unread)}, but no such field is read")
        if listed := some_of(names):
            warnings.warn(f"{self.name}: these fields are not used: {listed}", stacklevel=3)


class DataFrame(Protocol):
    """pandas' class, as far as a type checker needs to know it."""

    def itertuples(self) -> Iterable[object]: ...


Data = Source | Iterable[Mapping[str, Any]] | DataFrame | Rows


def fields_of(row: object) -> Fields:
    if isinstance(row, RefzooError):
        raise row
    if not isinstance(row, Mapping):
        raise RefzooError("a row must be an object")
    return Fields(row)


def some_of(names: Iterable[object]) -> str:
    """Users' names, for a message."""
    first = [str(name) for name in islice(names, LISTED + 1)]
    return inert_line(", ".join(first[:LISTED])) + (", …" if len(first) > LISTED else "")


def what_it_has(row: Mapping[str, Any]) -> str:
    """The end of the message for a row of no known shape."""
    return f"this one has {some_of(row) or 'no field'}. {COLUMN_ADVICE}"


def read_rows(data: Data, shapes: Shapes, reading: Reading, default: str = "json", by_line: bool = False) -> Rows:
    """`shapes` are what a table's header is known by. `default` is the format of a pipe, or of an unknown suffix.

    A text file is one row, or with `by_line` a row for each line. With `by_line`, a JSON string is a text too.
    """
    if isinstance(data, Rows):
        return data
    columns = checked_columns(reading.columns)
    if isinstance(data, str | os.PathLike):
        path = user_path(data)
        with blame(path):
            rows = _file_rows(path, shapes, Reading(columns, reading.format), default, by_line)
    else:
        rows = _given_rows(data, columns)
    return rows._replace(records=_under_our_names(rows, columns, by_line), mapped=list(columns))


def _under_our_names(rows: Rows, columns: Columns, takes_strings: bool) -> Iterator[Record]:
    missing = {column for column in columns.values() if column}
    with blame(rows.name):
        for number, row in rows.records:
            if takes_strings and isinstance(row, str):
                row = {"text": row}
            if isinstance(row, Mapping):
                cells = row_of(row.items())
                missing -= cells.keys()
                row = under_our_names(cells, columns)
            yield Record(number, row)
        require(not missing, f"there is no column {some_of(sorted(missing))}. {COLUMN_ADVICE}")


def _given_rows(data: object, columns: Columns) -> Rows:
    name = "the data"
    if frame := frame_of(data):
        return _frame_rows(name, Path(), frame, columns)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        found = f"a mapping of {some_of(data)}" if isinstance(data, Mapping) else type(data).__name__
        raise RefzooError(f"the data is a file name or a list of rows, a DataFrame or one Dataset, not {found}")
    return Rows(name, Path(), "row", (Record(number, row) for number, row in enumerate(data, 1)))


def _frame_rows(name: str, folder: Path, frame: Frame, columns: Columns) -> Rows:
    declared = {column_name(column): names for column, names in frame.classes.items()}
    records = (Record(number, row) for number, row in enumerate(frame.plain_rows(), 1))
    return Rows(name, folder, "row", records, under_our_names(declared, columns).get("label", ()))


def _file_rows(path: Path, shapes: Shapes, reading: Reading, default: str, by_line: bool) -> Rows:
    suffix = path.suffix.lower()
    form = reading.format or FORMATS.get(suffix, default)
    columns = reading.columns or {}
    require(form in SUFFIXES, f"there is no format {form!r}; {FORMAT_ADVICE}")
    require(path == STANDARD_INPUT or path.exists(), "no such file")
    require(reading.format or suffix not in NOT_READ, f"{suffix} is not read; save it as CSV, JSON Lines or Parquet")
    if form == "parquet":
        return _frame_rows(str(path), path.parent, parquet_frame(path), columns)._replace(format=form)

    first, lines = first_filled(text_lines(path))
    require(not first.startswith("version https://git-lfs"), "this is a Git LFS pointer; run `git lfs pull`")
    require_utf8(first)
    # Any file can be read as text, so that is not done unasked to one that starts like a table or like JSON.
    if not reading.format and FORMATS.get(suffix) in (None, "text"):
        head = list(islice(lines, TITLE_LINES))
        lines = chain(head, lines)
        if _starts_json(first):
            require(form == "json", f"its first line looks like JSON; {FORMAT_ADVICE}")
        else:
            _require_no_header(head, shapes, columns)
    unit = "line"
    if form == "json":
        unit, records = json_records(path, lines)
    elif form in DELIMITERS:
        records = table_records(lines, shapes, form, columns)
    elif by_line:
        records = line_records(lines)
    else:
        records = iter([Record(1, {"text": require_utf8("".join(lines)) or None})])
    return Rows(str(path), path.parent, unit or "item", records, format=form)


def _starts_json(line: str) -> bool:
    return line in ("[", "{") or line.startswith(('{"', '[{"')) or isinstance(json_or_error(line), list | str)


def _require_no_header(head: Sequence[str], shapes: Shapes, columns: Columns) -> None:
    """Below the first line, only several names of one word each count, since prose may have the word "text" too."""
    header = find_header(head, shapes, DELIMITERS["csv"], columns)
    if header is None:
        return
    are_names = len(header.names) > 1 and all(name.isidentifier() for name in header.names)
    cause = f"line {header.lines_above + 1} looks like a table's header"
    require(header.lines_above and not are_names, f"{cause}; {FORMAT_ADVICE}")
