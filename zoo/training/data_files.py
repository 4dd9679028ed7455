"""The one reader of data: rows with their places, from a file, a list or a typed table."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import RefzooError, blame, require

from ..records import LINE_SUFFIXES, Record, read_records, require_utf8, text_lines
from ..terminal import inert_line
from .fields import Columns, Fields, checked_columns, column_name, renaming, under_our_names
from .frames import Frame, frame_of, parquet_frame
from .tables import TITLE_LINES, Header, Shapes, find_header, table_records

T = TypeVar("T")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
PROSE_SUFFIXES = (".txt", ".md", ".text", ".raw")
ROW_SUFFIXES = (".csv", ".tsv", ".tab", ".json", *LINE_SUFFIXES)
STARTS_ROWS = re.compile(r'\s*(\[\s*)?\{"')  # as JSON does, and no prose
LISTED = 20  # rows or names in one message
PARQUET_START = b"PAR1"
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as an Excel workbook is; save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"ARROW1": "an Arrow file; give a DataFrame or a Dataset, or save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream; give a DataFrame or a Dataset, or save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
}


class Rows(NamedTuple):
    name: str
    folder: Path  # what the paths in a row are relative to
    unit: str  # what a record's number counts
    records: Iterable[Record]  # They are read as they are asked for, and so only once, until `listed`.
    classes: Sequence[str] = ()  # the labels that a `ClassLabel` declares
    is_typed: bool = False  # whether they are a typed table's

    def listed(self) -> "Rows":
        return self._replace(records=list(self.records))

    def parse(self, parse_row: Callable[[Fields, str], Iterable[T]], names_unused: bool = True) -> list[T]:
        """Every row is checked, and the bad ones are reported together. `parse_row` also gets the row's place."""
        examples: list[T] = []
        faults = []
        unused: dict[str, None] = {}
        count = 0
        for number, row in self.records:
            count += 1
            try:
                if isinstance(row, RefzooError):
                    raise row
                require(isinstance(row, Mapping), "a row must be an object")
                fields = Fields(row)
                examples += parse_row(fields, f"{self.unit} {number}")
                unused |= fields.unused
            except RefzooError as error:
                faults.append(f"\n  {self.unit} {number}: {error}")
        if faults:
            more = "\n  …" if len(faults) > LISTED else ""
            raise RefzooError(f"{self.name}: {len(faults)} of {count} rows are bad:{''.join(faults[:LISTED])}{more}")
        require(examples, f"{self.name}: there are no rows")
        if unused and names_unused:
            warnings.warn(f"{self.name}: these fields are not used: {some_of(unused)}", stacklevel=2)
        return examples


class DataFrame(Protocol):
    """pandas' class, as far as a type checker needs to know it."""

    def itertuples(self) -> Iterable[object]: ...


Data = Source | Iterable[Mapping[str, Any]] | DataFrame | Rows


def some_of(names: Iterable[object]) -> str:
    """Users' names, for a message."""
    first = [str(name) for name in islice(names, LISTED + 1)]
    return inert_line(", ".join(first[:LISTED])) + (", …" if len(first) > LISTED else "")


def what_it_has(row: Mapping[str, Any]) -> str:
    """The end of the message for a row of no known shape."""
    return f"this one has {some_of(row) or 'no field'}. Give other names with --column FIELD=NAME, or columns="


def read_rows(data: Data, shapes: Shapes, columns: Columns | None = None) -> Rows:
    """`shapes` are what a table's header is known by."""
    if isinstance(data, Rows):
        return data
    columns = checked_columns(columns)
    if isinstance(data, str | os.PathLike):
        rows = _file_rows(user_path(data), shapes, columns)
    else:
        rows = _given_rows(data, columns)
    return rows._replace(records=_under_our_names(rows, columns))


def _under_our_names(rows: Rows, columns: Columns) -> Iterator[Record]:
    missing = dict(columns)
    with blame(rows.name):
        for number, row in rows.records:
            if not isinstance(row, Mapping):
                yield Record(number, row)
                continue
            named = under_our_names(row, columns)
            given = set(map(column_name, row))
            found = renaming(missing, given)
            missing = {field: column for field, column in missing.items() if found.keys().isdisjoint((field, column))}
            if named or not row:  # A typed table's empty row has every column, and nothing in any.
                yield Record(number, named)
    if missing:
        warnings.warn(f"{rows.name}: there is no column {some_of(missing.values())}", stacklevel=2)


def _given_rows(data: object, columns: Columns) -> Rows:
    name = "the data"
    with blame(name):
        frame = frame_of(data)
    if frame:
        return _frame_rows(name, Path(), frame, columns)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        found = f"a mapping of {some_of(data)}" if isinstance(data, Mapping) else type(data).__name__
        raise RefzooError(f"the data is a file name or a list of rows, a DataFrame or one Dataset, not {found}")
    return Rows(name, Path(), "row", (Record(number, row) for number, row in enumerate(data, 1)))


def _frame_rows(name: str, folder: Path, frame: Frame, columns: Columns) -> Rows:
    declared = {column_name(column): names for column, names in frame.classes.items()}
    changes = renaming(columns, declared)
    classes = next((names for column, names in declared.items() if changes.get(column, column) == "label"), [])
    records = (Record(number, row) for number, row in enumerate(frame.plain_rows(), 1))
    return Rows(name, folder, "row", records, classes, is_typed=True)


def _file_rows(path: Path, shapes: Shapes, columns: Columns) -> Rows:
    with blame(path):
        start = _first_bytes(path)
        if start.startswith(PARQUET_START):
            return _frame_rows(str(path), path.parent, parquet_frame(path), columns)
        for prefix, found in OTHER_FORMATS.items():
            require(not start.startswith(prefix), f"this is {found}")
    if path.suffix.lower() in TABLE_SUFFIXES:
        return Rows(str(path), path.parent, "line", table_records(text_lines(path), shapes, columns=columns))
    unit, records = read_records(path)
    return Rows(str(path), path.parent, unit or "line", records)


def _first_bytes(path: Path) -> bytes:
    """A pipe gives its bytes only once, so it is taken for text."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(32)


def as_corpus(data: Data, shapes: Shapes, columns: Columns | None, is_cut: bool) -> Data:
    """A text file that is no table is one text.

    Where the text `is_cut` into windows, so is a file of any unknown suffix, and only a first line can be a header.
    """
    if not isinstance(data, str | os.PathLike):
        return data
    path = user_path(data)
    suffix = path.suffix.lower()
    may_be_prose = suffix not in ROW_SUFFIXES if is_cut else suffix in PROSE_SUFFIXES
    with blame(path):
        if not may_be_prose or not path.is_file() or _first_bytes(path).startswith((PARQUET_START, *OTHER_FORMATS)):
            return data
        filled = (line for line in text_lines(path) if line.strip())
        head = list(islice(filled, 1 if is_cut else TITLE_LINES))
        require(head, "the file is empty")
        if STARTS_ROWS.match(head[0]):
            return data
        if suffix in TABLE_SUFFIXES and (header := _header_in(head, shapes, columns)):
            if header.lines_above:
                cause = f"the line {head[header.lines_above].strip()[:80]!r} is taken for a table's header"
                advice = "to read the file as one text, give --window"
                warnings.warn(f"{path}: {cause}, and what is above it for a title; {advice}", stacklevel=2)
            return data
        text = require_utf8("".join(text_lines(path)))
    return Rows(str(path), path.parent, "line", [Record(1, {"text": text})])


def _header_in(lines: Sequence[str], shapes: Shapes, columns: Columns | None) -> Header | None:
    try:
        return find_header(lines, shapes, columns=checked_columns(columns))
    except RefzooError:
        return None
