"""The rows of a CSV or TSV file, as spreadsheets save them."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from refzoo.display.showing import shorten
from refzoo.loaders.containers.json_files import MAX_BYTES, parse_json
from refzoo.ops.errors import RefzooError, require

from .fields import COLUMN_ADVICE, Columns, column_name, field_names, row_of
from .records import Record, require_utf8

DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}  # A table of one column is taken to have the first.
TITLE_LINES = 50  # So many may stand above the header.
JOINED = ("prompt", "text", "completion")  # A completion follows its prompt at once, so their spaces matter.

Shapes = Sequence[Sequence[str]]  # Each lists the fields that one shape of row must have.


class Header(NamedTuple):
    lines_above: int
    delimiter: str
    names: list[str]
    fields: list[str]  # what each name stands for


def find_header(lines: Sequence[str], shapes: Shapes, delimiters: str, columns: Columns) -> Header | None:
    """The first line that names all the fields of a shape."""
    for index, line in enumerate(lines):
        for delimiter in sorted(delimiters, key=line.count, reverse=True):
            names = list(map(column_name, _cells(line, delimiter)))
            fields = field_names(names, columns)
            if any(set(shape) <= set(fields) for shape in shapes):
                return Header(index, delimiter, names, fields)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return []


def _width(cells: Sequence[str]) -> int:
    """How far to the right a row is filled."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _required_header(lines: Sequence[str], shapes: Shapes, delimiters: str, columns: Columns) -> Header:
    """Only a title may stand above the header. A line that is as wide as the table could be the real header."""
    header = find_header(lines, shapes, delimiters, columns)
    if header is None:
        wanted = ", or ".join(" and ".join(columns.get(field) or field for field in shape) for shape in shapes)
        first = next((line.strip() for line in lines if line.strip()), "")
        raise RefzooError(f"no header names {wanted}; the first line is {shorten(first, 80)!r}. {COLUMN_ADVICE}")
    for number, line in enumerate(lines[: header.lines_above], 1):
        if _width(_cells(line, header.delimiter)) >= _width(header.names):
            cause = (
                f"the header could be line {number}, {shorten(line.strip(), 80)!r}, or line {header.lines_above + 1}"
            )
            raise RefzooError(f"{cause}. Delete the lines above the header. {COLUMN_ADVICE}")
    return header


def table_records(lines: Iterable[str], shapes: Shapes, form: str, columns: Columns) -> Iterator[Record]:
    """Reads a line at a time. A row of empty cells is an empty row, and so is a blank line in a single column."""
    rest = iter(lines)
    head = list(islice(rest, TITLE_LINES))
    header = _required_header(head, shapes, DELIMITERS[form], columns)
    # The header shows on which sides of a separator its writer puts spaces. Quotes protect those after one.
    pads_before = f" {header.delimiter}" in head[header.lines_above]
    pads_after = f"{header.delimiter} " in head[header.lines_above]
    keeps_spaces = "completion" in header.fields and not pads_before
    verbatim = [index for index, field in enumerate(header.fields) if keeps_spaces and field in JOINED]
    skips_spaces = pads_after or not keeps_spaces

    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    body = chain(head[header.lines_above + 1 :], rest)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=skips_spaces, strict=True)
    blanks: list[Record] = []
    while True:
        number = header.lines_above + reader.line_num + 2
        try:
            typed = list(map(require_utf8, next(reader)))
            cells = [cell if index in verbatim else cell.strip() for index, cell in enumerate(typed)]
            # Files that were joined repeat their header.
            is_header = len(cells) > 1 and list(map(column_name, cells)) == header.names
            if not cells and len(header.names) == 1:
                blanks.append(Record(number, {}))
            elif cells and not is_header:
                yield from blanks
                blanks.clear()
                yield Record(number, _table_row(cells, header))
        except StopIteration:
            return
        except csv.Error as error:
            yield Record(number, RefzooError(f"its quotes do not pair up ({error})"))
        except RefzooError as error:
            require(reader.line_num >= number - header.lines_above - 1, str(error))  # The file itself has failed.
            yield Record(number, error)


def _table_row(cells: Sequence[str], header: Header) -> dict[str, object]:
    """The cells under their columns' names, with None for an empty one."""
    if header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        cause = "a quote at the start of a text joins it with the next rows"
        raise RefzooError(f"{cause}; double that quote, and quote the text")
    named: list[tuple[str, object]] = []
    for index, (name, cell) in enumerate(zip_longest(header.names, cells, fillvalue="")):
        if name and header.fields[index] == "label" and cell.startswith('{"'):
            named.append((name, parse_json(cell)))  # a soft label
        elif name:
            named.append((name, cell or None))
        elif cell:
            # Only the first column may have no name: pandas puts its row numbers there.
            advice = f"put quotes around a text that holds {header.delimiter!r}"
            require(index == 0, f"it has more cells than the header; {advice}")
    return row_of(named) if "".join(cells).strip() else {}
