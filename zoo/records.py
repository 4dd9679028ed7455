"""Files of JSON records, as people save them: JSON Lines or one document, with any line ends."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from refzoo.loaders.containers.json_files import MAX_BYTES, parse_json
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import RefzooError, blame, require

STANDARD_INPUT = Path("-")
LINE_SUFFIXES = (".jsonl", ".ndjson")
BYTE_ORDER_MARK = "\ufeff"
BLANKS = f"{BYTE_ORDER_MARK} \t\r\n\xa0"
LINES_TRIED = 100  # of a file that is not one document, to see whether it is JSON Lines


class Record(NamedTuple):
    number: int
    value: Any  # JSON, or a RefzooError where the line is bad


class Records(NamedTuple):
    unit: str  # what their numbers count: "line", "item", or nothing for a lone document
    records: Iterator[Record]


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a file, or of standard input for "-". One over the limit is cut past it, and its rest skipped."""
    with blame(path), _open(path) as binary:
        file = io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape")
        while line := file.readline(MAX_BYTES + 1):
            yield line
            while len(line) > MAX_BYTES and not line.endswith("\n"):
                line = file.readline(MAX_BYTES + 1)
        file.detach()  # Otherwise the wrapper would close standard input.


def _open(path: Path) -> AbstractContextManager[BinaryIO]:
    if path != STANDARD_INPUT:
        return user_path(path).open("rb")
    require(sys.stdin is not None, "standard input is closed")
    return nullcontext(sys.stdin.buffer)


def require_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RefzooError("not UTF-8 text; save the file as UTF-8") from None
    require("\0" not in text, "not UTF-8 text (it looks like UTF-16); save the file as UTF-8")
    return text


def read_records(path: Path) -> Records:
    """The records of JSON Lines, the items of a JSON list, or a lone document."""
    return records_in(text_lines(path), path)


def records_in(lines: Iterator[str], path: Path) -> Records:
    """The same, from the lines of a file that is already open."""
    head = _read_head(lines)
    document = _parse("".join(head))
    filled = [line for line in head if line.strip()]
    if _is_json_lines(path, filled, document):
        return Records("line", line_records(chain(head, lines)))
    require(filled, f"{path}: the file is empty")
    if isinstance(document, RefzooError):
        raise RefzooError(f"{path}: {document}")
    if isinstance(document, list):
        return Records("item", (Record(number, item) for number, item in enumerate(document, 1)))
    return Records("", iter([Record(1, document)]))


def read_document(path: Path) -> Any:
    """The one JSON value in a file."""
    records = list(islice(read_records(path).records, 2))
    require(len(records) == 1, f"{path}: expected one JSON document")
    document = records[0].value
    if isinstance(document, RefzooError):
        raise RefzooError(f"{path}: {document}")
    return document


def _parse(text: str) -> Any:
    """The JSON value, or the error that says why there is none."""
    try:
        # Files that were joined bring their byte order marks along.
        return parse_json(require_utf8(text).lstrip(BYTE_ORDER_MARK))
    except RefzooError as error:
        return error


def line_records(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip(BLANKS):
            yield Record(number, _parse(line))


def _read_head(lines: Iterator[str]) -> list[str]:
    """All the lines, or as many as it takes to see that they are not one document."""
    head = []
    size = 0
    objects_in_a_row = 0
    for line in lines:
        head.append(line)
        size += len(line)
        if _is_whole_object(line):
            objects_in_a_row += 1
        elif line.strip():
            objects_in_a_row = 0
        # Inside one document, a comma would stand between two objects.
        if objects_in_a_row == 2 or size > MAX_BYTES:
            break
    return head


def _is_whole_object(line: str) -> bool:
    return line.startswith(("{", BYTE_ORDER_MARK)) and isinstance(_parse(line), dict)


def _is_json_lines(path: Path, filled: list[str], document: Any) -> bool:
    """`filled` are the first lines that are not blank, and `document` is what they give when parsed as one."""
    is_named_so = path.suffix.lower() in LINE_SUFFIXES
    if isinstance(document, RefzooError):
        return is_named_so or any(map(_is_whole_object, filled[:LINES_TRIED]))
    return is_named_so and len(filled) == 1 and not isinstance(document, list)
