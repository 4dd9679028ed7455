"""The numbered records of a text file: its lines, or its JSON values."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from refzoo.loaders.containers.json_files import MAX_BYTES, parse_json
from refzoo.ops.errors import RefzooError, blame, require

STANDARD_INPUT = Path("-")
LINES_TRIED = 100
BYTE_ORDER_MARK = "\ufeff"
BLANKS = f"{BYTE_ORDER_MARK} \t\r\n\xa0"


class Record(NamedTuple):
    number: int
    value: Any  # JSON, or a RefzooError where the line is bad


class Records(NamedTuple):
    unit: str  # What their numbers count: "line", "item", or nothing for a lone document.
    records: Iterator[Record]


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a file, or of standard input for "-"."""
    with blame(path):
        require(path != STANDARD_INPUT or sys.stdin, "standard input is closed")
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as binary:
            file = io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape")
            while line := file.readline(MAX_BYTES + 1):
                require(len(line) <= MAX_BYTES, "a line is over the limit of 64 MiB")
                # Files that were joined bring their byte order marks along.
                yield line.removeprefix(BYTE_ORDER_MARK)
            file.detach()  # Otherwise the wrapper would close standard input.


def whole_text(lines: Iterable[str]) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        require(text.tell() <= MAX_BYTES, "the text is over the limit of 64 MiB")
    return text.getvalue()


def require_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RefzooError("not UTF-8 text; save the file as UTF-8") from None
    require("\0" not in text, "not UTF-8 text; save the file as UTF-8")
    return text


def first_filled(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The first line that is not blank, and all the lines again."""
    for blanks, line in enumerate(lines):
        if line.strip(BLANKS):
            return line.strip(BLANKS), chain(["\n"] * blanks, [line], lines)
    return "", iter(())


def line_records(lines: Iterable[str]) -> Iterator[Record]:
    """A text for each line. A blank line between two texts is an empty row."""
    previous = 0
    for number, line in enumerate(lines, 1):
        if not line.strip(BLANKS):
            continue
        yield from (Record(blank, {}) for blank in range(previous + 1, number))
        previous = number
        try:
            yield Record(number, require_utf8(line).removesuffix("\n"))
        except RefzooError as error:
            yield Record(number, error)


def json_records(path: Path, lines: Iterator[str] | None = None) -> Records:
    """The lines of JSON Lines, the items of a list, or a lone document.

    Whatever the suffix, it is JSON Lines where it opens no list, and a line near its start holds a whole value.
    """
    first, lines = first_filled(lines or text_lines(path))
    head = list(islice(lines, LINES_TRIED))
    lines = chain(head, lines)
    outermost = (line for line in head if line.startswith(("{", '"')) or line.strip() == first)
    has_whole_line = any(not isinstance(json_or_error(line), RefzooError) for line in outermost)
    if not first or (has_whole_line and not first.startswith("[")):
        numbered = enumerate(lines, 1)
        return Records("line", (Record(number, json_or_error(line)) for number, line in numbered if line.strip(BLANKS)))
    with blame(path):
        document = parse_json(require_utf8(whole_text(lines)))
    if isinstance(document, list):
        return Records("item", (Record(number, item) for number, item in enumerate(document, 1)))
    return Records("", iter([Record(1, document)]))


def read_document(path: Path) -> Any:
    """The one JSON value in a file."""
    with blame(path):
        return parse_json(require_utf8(whole_text(text_lines(path.expanduser()))))


def json_or_error(text: str) -> Any:
    try:
        return parse_json(require_utf8(text))
    except RefzooError as error:
        return error
