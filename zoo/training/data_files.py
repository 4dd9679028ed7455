"""A data file's rows, each with its line: from JSON Lines, a JSON list, or a table as spreadsheets save it."""

import csv
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from refzoo.loaders.json_files import MAX_BYTES
from refzoo.loaders.sources import Source
from refzoo.ops.errors import RefzooError, blame, require

from ..records import Record, read_records, require_utf8, text_lines

T = TypeVar("T")
Data = Source | Iterable[Mapping[str, Any]]
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
DELIMITERS = ",;\t|"
TITLE_LINES = 50
LISTED = 20
BOOLEANS = {**dict.fromkeys(("true", "yes", "y", "1"), True), **dict.fromkeys(("false", "no", "n", "0"), False)}


class Rows(NamedTuple):
    name: str
    folder: Path  # what the paths in a row are relative to
    unit: str  # what a record's number counts
    records: list[Record]

    def parse(self, parse_row: Callable[[Mapping[str, Any], str], Iterable[T]]) -> list[T]:
        """Every row is checked, and the bad ones are reported together. `parse_row` also gets the row's place."""
        examples: list[T] = []
        faults = []
        for number, row in self.records:
            try:
                if isinstance(row, RefzooError):
                    raise row
                require(isinstance(row, Mapping), "a row must be an object")
                examples += parse_row(row, f"{self.unit} {number}")
            except RefzooError as error:
                faults.append(f"\n  {self.unit} {number}: {error}")
        more = "\n  …" * (len(faults) > LISTED)
        require(
            not faults,
            f"{self.name}: {len(faults)} of {len(self.records)} rows are bad:{''.join(faults[:LISTED])}{more}",
        )
        require(examples, f"{self.name}: there are no rows")
        return examples


def read_rows(data: Data, columns: Sequence[str]) -> Rows:
    """`columns` are those that a table must have."""
    if not isinstance(data, str | os.PathLike):
        require(
            isinstance(data, Iterable) and not isinstance(data, Mapping), "the data is a file name or a list of rows"
        )
        return Rows("the data", Path(), "row", [Record(*pair) for pair in enumerate(data, 1)])
    path = Path(data).expanduser()
    if path.suffix.lower() in TABLE_SUFFIXES:
        with blame(path):
            return Rows(str(path), path.parent, "line", list(_table(list(text_lines(path)), columns)))
    unit, records = read_records(path)
    return Rows(str(path), path.parent, unit or "line", list(records))


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _header(lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str]:
    """The first line that names the columns, and its delimiter."""
    for index, line in enumerate(islice(lines, TITLE_LINES)):
        require_utf8(line)
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            with suppress(csv.Error):
                if set(columns) <= set(
                    _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
                ):
                    return index, delimiter
    cause = f"no header line names the column{'s' * (len(columns) > 1)} {' and '.join(columns)}"
    raise RefzooError(f"{cause}; a data file is a table with a header, or JSON Lines")


def _table(lines: Sequence[str], columns: Sequence[str]) -> Iterator[Record]:
    start, delimiter = _header(lines, columns)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    names = _names(next(reader))
    for column in columns:
        require(names.count(column) == 1, f"two columns are named {column}")
    while (number := start + reader.line_num + 1) <= len(lines):
        try:
            cells = [require_utf8(cell).strip() for cell in next(reader)]
            merged = delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells)
            require(
                not merged,
                "a quote at the start of a text joins it with the next rows; double that quote, and quote the text",
            )
            if any(cells) and _names(cells) != names:  # joined files repeat the header
                stray = any(
                    cell for index, cell in enumerate(cells) if index >= len(names) or (index and not names[index])
                )
                require(
                    not stray, f"it has more cells than the header; put quotes around a text that holds {delimiter!r}"
                )
                yield Record(number, {name: cell for name, cell in zip(names, cells, strict=False) if cell})
        except csv.Error as error:
            yield Record(number, RefzooError(f"its quotes do not pair up ({error})"))
        except RefzooError as error:
            yield Record(number, error)


def boolean(value: Any) -> bool | None:
    return BOOLEANS.get(str(value).strip().lower())
