"""Files of JSON records, as people save them: JSON Lines or one document, with any line ends."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from refzoo.loaders.json_files import MAX_BYTES, parse_json
from refzoo.ops.errors import RefzooError, blame, require

LINE_SUFFIXES = (".jsonl", ".ndjson")


class Record(NamedTuple):
    line: int
    value: Any  # a RefzooError where the line is bad


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a file, or of standard input for "-". One over the limit is cut there, and the rest skipped."""
    with blame(path), nullcontext(sys.stdin.buffer) if str(path) == "-" else path.expanduser().open("rb") as binary:
        file = io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape")
        while line := file.readline(MAX_BYTES + 1):
            rest = line
            while len(rest) > MAX_BYTES and not rest.endswith("\n"):
                rest = file.readline(MAX_BYTES + 1)
            yield line
        file.detach()


def require_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RefzooError("not UTF-8 text; save the file as UTF-8") from None
    require("\0" not in text, "not UTF-8 text (it looks like UTF-16); save the file as UTF-8")
    return text


def _record(line: int, text: str) -> Record:
    try:
        return Record(line, parse_json(require_utf8(text).lstrip("\ufeff")))  # joined files bring their marks along
    except RefzooError as error:
        return Record(line, error)


def _records(lines: Iterable[str]) -> Iterator[Record]:
    return (_record(number, text) for number, text in enumerate(lines, 1) if text.strip("\ufeff \t\r\n\xa0"))


def _read(path: Path) -> tuple[bool, Iterator[Record]]:
    """Whether the file is JSON Lines, and its records. Otherwise it is one document, and gives one record."""
    lines = text_lines(path)
    head, size, whole = [], 0, 0
    for text in lines:  # Two whole objects in a row, each alone on its line, cannot be part of one document.
        head.append(text)
        size += len(text)
        if text.strip():
            whole = whole + 1 if text.startswith("{") and isinstance(_record(0, text).value, dict) else 0
        if whole == 2 or size > MAX_BYTES:
            break
    document, filled = _record(1, "".join(head)), [text for text in head if text.strip()]
    is_bad, named_lines = isinstance(document.value, RefzooError), path.suffix.lower() in LINE_SUFFIXES
    has_objects = (
        isinstance(record.value, dict) for record in _records(text for text in filled[:100] if text[0] in "{\ufeff")
    )
    if (is_bad and (named_lines or any(has_objects))) or (
        named_lines and len(filled) == 1 and not isinstance(document.value, list)
    ):
        return True, _records(chain(head, lines))
    require(filled, f"{path}: the file is empty")
    require(not is_bad, f"{path}: {document.value}")
    return False, iter([document])


def read_records(path: Path) -> tuple[str, Iterator[Record]]:
    """Records, also from a JSON list; and what their numbers count: "line", "item", or nothing for a lone document."""
    is_lines, records = _read(path)
    if is_lines:
        return "line", records
    (document,) = records
    if isinstance(document.value, list):
        return "item", (Record(*pair) for pair in enumerate(document.value, 1))
    return "", iter([document])


def read_document(path: Path) -> Any:
    """The one JSON value in a file."""
    records = list(islice(read_records(path)[1], 2))
    require(len(records) == 1, f"{path}: expected one JSON document")
    if isinstance(records[0].value, RefzooError):
        raise RefzooError(f"{path}: {records[0].value}")
    return records[0].value
