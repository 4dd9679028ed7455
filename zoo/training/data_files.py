"""A data file's rows, each with its line: from JSON Lines, a JSON list, or a table as spreadsheets save it."""

import csv
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from refzoo.loaders.containers.json_files import MAX_BYTES
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import RefzooError, blame, require

from ..records import Record, read_records, require_utf8, text_lines

T = TypeVar("T")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
DELIMITERS = ",;\t|"
TITLE_LINES = 50  # may stand above a table's header
LISTED = 20  # rows that one message names
YES = ("true", "yes", "y", "1")
NO = ("false", "no", "n", "0")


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
        if faults:
            listed = "".join(faults[:LISTED])
            more = "\n  …" if len(faults) > LISTED else ""
            raise RefzooError(f"{self.name}: {len(faults)} of {len(self.records)} rows are bad:{listed}{more}")
        require(examples, f"{self.name}: there are no rows")
        return examples


Data = Source | Iterable[Mapping[str, Any]] | Rows


class Header(NamedTuple):
    lines_above: int
    delimiter: str


def read_rows(data: Data, columns: Sequence[str]) -> Rows:
    """`columns` are those that a table must have."""
    if isinstance(data, Rows):
        return data
    if not isinstance(data, str | os.PathLike):
        is_rows = isinstance(data, Iterable) and not isinstance(data, Mapping)
        require(is_rows, "the data is a file name or a list of rows")
        return Rows("the data", Path(), "row", [Record(number, row) for number, row in enumerate(data, 1)])
    path = user_path(data)
    if path.suffix.lower() in TABLE_SUFFIXES:
        lines = list(text_lines(path))
        with blame(path):
            return Rows(str(path), path.parent, "line", list(table_records(lines, columns)))
    unit, records = read_records(path)
    return Rows(str(path), path.parent, unit or "line", list(records))


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def find_header(lines: Sequence[str], columns: Sequence[str], delimiters: str = DELIMITERS) -> Header:
    """The first line that names the columns."""
    for index, line in enumerate(lines[:TITLE_LINES]):
        require_utf8(line)
        for delimiter in sorted(delimiters, key=line.count, reverse=True):
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if set(columns) <= set(_names(cells)):
                    return Header(index, delimiter)
    noun = "columns" if len(columns) > 1 else "column"
    cause = f"no header line names the {noun} {' and '.join(columns)}"
    raise RefzooError(f"{cause}; a data file is a table with a header, or JSON Lines")


def table_records(lines: Iterable[str], columns: Sequence[str], delimiters: str = DELIMITERS) -> Iterator[Record]:
    """Reads a line at a time. A header with one column is taken to have the first of the `delimiters`."""
    rest = iter(lines)
    head = list(islice(rest, TITLE_LINES))
    lines_above, delimiter = find_header(head, columns, delimiters)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    reader = csv.reader(chain(head[lines_above:], rest), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        names = _names(next(reader))
    except csv.Error as error:
        raise RefzooError(f"the quotes of its header do not pair up ({error})") from None
    for column in columns:
        require(names.count(column) == 1, f"two columns are named {column}")
    while True:
        number = lines_above + reader.line_num + 1
        try:
            cells = [require_utf8(cell).strip() for cell in next(reader)]
            repeats_header = len(names) > 1 and _names(cells) == names  # Files that were joined do that.
            if any(cells) and not repeats_header:
                yield Record(number, _table_row(cells, names, delimiter))
        except StopIteration:
            return
        except csv.Error as error:
            yield Record(number, RefzooError(f"its quotes do not pair up ({error})"))
        except RefzooError as error:
            yield Record(number, error)


def _table_row(cells: Sequence[str], names: Sequence[str], delimiter: str) -> dict[str, str]:
    """The cells that are not empty, under their columns' names."""
    if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        cause = "a quote at the start of a text joins it with the next rows"
        raise RefzooError(f"{cause}; double that quote, and quote the text")
    row = {}
    for index, (name, cell) in enumerate(zip_longest(names, cells, fillvalue="")):
        if cell:
            # Only the first column may have no name: pandas puts its row numbers there.
            is_expected = name or index == 0
            require(
                is_expected, f"it has more cells than the header; put quotes around a text that holds {delimiter!r}"
            )
            row[name] = cell
    return row


def require_training_split(row: Mapping[str, Any]) -> None:
    split = row.get("split", "train")
    require(str(split).lower() == "train", f"its split is {split!r}; train only on 'train' rows")


def boolean(value: object) -> bool | None:
    """None where the value is neither a yes nor a no."""
    word = str(plain(value)).strip().lower()
    return word in YES if word in YES + NO else None
