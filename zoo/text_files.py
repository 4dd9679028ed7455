"""A file of texts, read a line at a time: plain text, JSON or a table."""

import re
import reprlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import RefzooError, blame, require

from .records import (
    BLANKS,
    BYTE_ORDER_MARK,
    LINE_SUFFIXES,
    STANDARD_INPUT,
    Record,
    Records,
    line_records,
    records_in,
    require_utf8,
    text_lines,
)
from .terminal import inert_line
from .training.tables import DELIMITERS, TITLE_LINES, find_header, table_records

FORMATS = ("text", "json", "csv", "tsv")
SUFFIX_FORMATS = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".json": "json", **dict.fromkeys(LINE_SUFFIXES, "json")}
ID_FIELDS = ("id", "_id")
FIELDS_NAMED = 8
STARTS_JSON = re.compile(r'\{\s*("|$)|\[\s*("|\{|\]\s*$|$)|"([^"\\]|\\.)*"$')
# Prose may have the word "text" between commas too, but its other parts are then more than a word.
ONLY_NAMES = re.compile(rf'("?[\w.#-]*"? *[{DELIMITERS}] *)*"?[\w.#-]*"?')


class Text(NamedTuple):
    number: int
    text: str | RefzooError  # the error, where the record holds no text
    id: object = None


class TextFile:
    """`fields` are the names that a text may stand under in an object or a table."""

    def __init__(self, path: Path, fields: Sequence[str], form: str | None = None) -> None:
        require(path == STANDARD_INPUT or user_path(path).exists(), f"{path}: no such file")
        require(form in (None, *FORMATS), f"the format must be one of {', '.join(FORMATS)}, not {form!r}")
        self.path = path
        self.fields = fields
        self.form = form or SUFFIX_FORMATS.get(path.suffix.lower())
        self.advice = ""  # for a bad record, where the format was a guess
        self.can_be_read_again = path != STANDARD_INPUT and user_path(path).is_file()
        self._unused: set[str] = set()
        self.unit, self._records = self._open()

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def texts(self) -> Iterator[Text]:
        """Blank lines give none."""
        with blame(self.path):
            for record in self._records:
                try:
                    text = self._text(record)
                except RefzooError as error:
                    text = Text(record.number, RefzooError(f"{error}{self.advice}"))
                yield text

    def rewind(self) -> None:
        self.unit, self._records = self._open()

    def _open(self) -> Records:
        rest = text_lines(self.path)
        head = list(islice(rest, TITLE_LINES))
        lines = chain(head, rest)
        first = next((line.strip(BLANKS) for line in head if line.strip(BLANKS)), "")
        with blame(self.path):
            require_utf8(first)
        self.form = self.form or self._guess_form(first)
        if self.form == "text" or not any(head):
            return Records("line", _plain_records(lines))
        if self.form == "json":
            return _json_records(lines, first, self.path)
        delimiters = f"\t{DELIMITERS}" if self.form == "tsv" else DELIMITERS
        column = self._column(head)
        wanted = f"no header line names the column {' or '.join(self.fields)}"
        require(column, f"{self.path}: {wanted}; if each line is a text, give --format text")
        return Records("line", table_records(lines, [[column]], delimiters))

    def _guess_form(self, first_line: str) -> str:
        if self.path.suffix.lower() == ".txt" and first_line.lower() in self.fields:
            return "text"  # In such a file a lone word is a text, and no header.
        if STARTS_JSON.match(first_line) and not self._column([first_line]):
            form = "json"
        elif self._column([first_line]) and ("\t" in first_line or ONLY_NAMES.fullmatch(first_line)):
            form = "tsv" if "\t" in first_line else "csv"
        else:
            return "text"
        self.advice = f" (the file was taken for {form.upper()}; if each line is a text, give --format text)"
        return form

    def _column(self, head: Sequence[str]) -> str:
        """The first of the fields that a header among these lines names, or ""."""
        for field in self.fields:
            with suppress(RefzooError):
                find_header([line.encode(errors="replace").decode() for line in head], [[field]])
                return field
        return ""

    def _text(self, record: Record) -> Text:
        number, value = record
        if isinstance(value, RefzooError):
            raise value
        if isinstance(value, str):
            return Text(number, value)
        wanted = " or ".join(self.fields)
        require(isinstance(value, Mapping), f"expected a string or an object with {wanted}, not {reprlib.repr(value)}")
        found = [field for field in self.fields if field in value]
        require(found, f"it has no {wanted}")
        require(len(found) == 1, f"it has both {' and '.join(found)}; keep one")
        text = value[found[0]]
        require(isinstance(text, str), f"its {found[0]} must be a string, not {reprlib.repr(text)}")
        id_field = next((field for field in ID_FIELDS if field in value), "id")
        self._name_unused([key for key in value if key not in (*found, id_field, "")])
        return Text(number, text, value.get(id_field))

    def _name_unused(self, keys: Sequence[str]) -> None:
        new = [key for key in keys if key not in self._unused]
        if new and len(self._unused) < FIELDS_NAMED:
            self._unused.update(new)
            names = inert_line(", ".join(new[:FIELDS_NAMED]))
            warnings.warn(f"{self.path}: only the text is given to the model, and not {names}", stacklevel=2)


def _plain_records(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not line.strip(BLANKS):
            continue
        try:
            # Files that were joined bring their byte order marks along.
            record = Record(number, require_utf8(line).removeprefix(BYTE_ORDER_MARK).removesuffix("\n"))
        except RefzooError as error:
            record = Record(number, error)
        yield record


def _json_records(lines: Iterator[str], first_line: str, path: Path) -> Records:
    """A first line that is a whole string or object shows JSON Lines, which then need not be read ahead."""
    if any(isinstance(record.value, str | dict) for record in line_records([first_line])):
        return Records("line", line_records(lines))
    unit, records = records_in(lines, path)
    return Records(unit or "item", records)
