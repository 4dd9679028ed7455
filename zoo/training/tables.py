"""A table's rows, as spreadsheets save them."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from refzoo.loaders.containers.json_files import MAX_BYTES, parse_json
from refzoo.ops.errors import RefzooError, require

from ..display import shorten
from ..records import Record, require_utf8
from .fields import Columns, column_name, renaming

DELIMITERS = ",;\t|"
TITLE_LINES = 50  # may stand above a table's header
JOINED = ("prompt", "text", "completion")  # A completion follows its prompt at once, so their spaces matter.

Shapes = Sequence[Sequence[str]]  # Each lists the fields that one shape of row must have.


class Header(NamedTuple):
    lines_above: int
    delimiter: str
    names: list[str]
    fields: list[str]  # what each name stands for


def find_header(
    lines: Sequence[str], shapes: Shapes, delimiters: str = DELIMITERS, columns: Columns | None = None
) -> Header:
    """The first line that names all the fields of a shape."""
    for index, line in enumerate(lines[:TITLE_LINES]):
        require_utf8(line)
        for delimiter in sorted(delimiters, key=line.count, reverse=True):
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                names = list(map(column_name, cells))
                changes = renaming(columns or {}, names)
                fields = [changes.get(name, name) for name in names]
                if any(set(shape) <= set(fields) for shape in shapes):
                    return Header(index, delimiter, names, fields)
    noun = "columns" if len(shapes[0]) > 1 else "column"
    wanted = ", or ".join(" and ".join(shape) for shape in shapes)
    first = next((line.strip() for line in lines if line.strip()), "")
    cause = f"no header line names the {noun} {wanted}; its first line is {shorten(first, 80)!r}"
    raise RefzooError(f"{cause}. If the columns have other names, give them with --column FIELD=NAME, or columns=")


def table_records(
    lines: Iterable[str], shapes: Shapes, delimiters: str = DELIMITERS, columns: Columns | None = None
) -> Iterator[Record]:
    """Reads a line at a time. A header with one column is taken to have the first of the `delimiters`."""
    rest = iter(lines)
    head = list(islice(rest, TITLE_LINES))
    header = find_header(head, shapes, delimiters, columns)
    for field in chain.from_iterable(shapes):
        require(header.fields.count(field) < 2, f"two columns are named {field}")
    # The header shows on which sides of a separator its writer puts spaces. Quotes protect those after one.
    pads_before = f" {header.delimiter}" in head[header.lines_above]
    pads_after = f"{header.delimiter} " in head[header.lines_above]
    keeps_spaces = "completion" in header.fields and not pads_before
    verbatim = [index for index, field in enumerate(header.fields) if keeps_spaces and field in JOINED]
    skips_spaces = pads_after or not keeps_spaces

    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    from_header = chain(head[header.lines_above :], rest)
    reader = csv.reader(from_header, delimiter=header.delimiter, skipinitialspace=skips_spaces, strict=True)
    try:
        next(reader)
    except csv.Error as error:
        raise RefzooError(f"the quotes of its header do not pair up ({error})") from None
    while True:
        number = header.lines_above + reader.line_num + 1
        try:
            typed = list(map(require_utf8, next(reader)))
            cells = [cell if index in verbatim else cell.strip() for index, cell in enumerate(typed)]
            # Files that were joined repeat their header.
            is_header = len(cells) > 1 and list(map(column_name, cells)) == header.names
            if "".join(cells).strip() and not is_header:
                yield Record(number, _table_row(cells, header))
        except StopIteration:
            return
        except csv.Error as error:
            yield Record(number, RefzooError(f"its quotes do not pair up ({error})"))
        except RefzooError as error:
            yield Record(number, error)


def _table_row(cells: Sequence[str], header: Header) -> dict[str, object]:
    """The cells under their columns' names, with None for an empty one."""
    if header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        cause = "a quote at the start of a text joins it with the next rows"
        raise RefzooError(f"{cause}; double that quote, and quote the text")
    row: dict[str, object] = {}
    for index, (name, cell) in enumerate(zip_longest(header.names, cells, fillvalue="")):
        if name and header.fields[index] == "label" and cell.startswith('{"'):
            row[name] = parse_json(cell)  # a soft label
        elif name:
            row[name] = cell or row.get(name)
        elif cell:
            # Only the first column may have no name: pandas puts its row numbers there.
            advice = f"put quotes around a text that holds {header.delimiter!r}"
            require(index == 0, f"it has more cells than the header; {advice}")
    return row
