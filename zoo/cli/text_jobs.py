"""Takes a file of texts through a model a window at a time, so that memory stays flat, and prints the results."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from torch import Tensor

from refzoo.batching import groups
from refzoo.data.fields import SECOND_TEXTS, Columns, Fields
from refzoo.data.records import STANDARD_INPUT
from refzoo.data.rows import LISTED, Reading, fields_of, read_rows, what_it_has
from refzoo.loaders.progress import progress
from refzoo.ops.errors import RefzooError, require

from .printing import print_text, to_json

WINDOW_TEXTS = 1024  # The model sorts a window's texts by length, so a larger one needs less padding.


class Text(NamedTuple):
    number: int
    text: str
    id: object


Output = TypeVar("Output")  # for one text
Outputs = TypeVar("Outputs")  # for a window of texts


class TextFile:
    """`fields` are the column names that may hold the text. With `keeps_places`, no row may be skipped."""

    def __init__(
        self, path: Path, fields: Sequence[str], columns: Columns, form: str | None, keeps_places: bool = False
    ) -> None:
        self.path = path
        self.fields = fields
        self.keeps_places = keeps_places
        self.unused: dict[str, None] = {}
        shapes = [[field] for field in fields]
        self.open = partial(read_rows, path, shapes, Reading(columns, form), default="text", by_line=True)
        self.rows = self.open()

    def texts(self, check: Callable[[str], object]) -> Iterator[Text | RefzooError]:
        skips_empty_rows = self.rows.format in ("text", "csv", "tsv") and not self.keeps_places
        for number, row in self.rows.records:
            if row == {} and skips_empty_rows:
                continue
            try:
                text = self._text(number, fields_of(row))
                check(text.text)
                yield text
            except RefzooError as error:
                yield RefzooError(f"{self.path}, {self.rows.unit} {number}: {error}")

    def _text(self, number: int, row: Fields) -> Text:
        require(row, "it is empty, and would have no result in its place; delete it or fill it")
        found = [field for field in self.fields if field in row]
        require(found, f"a row needs {' or '.join(self.fields)}; {what_it_has(row)}")
        require(len(found) == 1, f"it has both {' and '.join(found)}; keep one")
        text = row[found[0]]
        require(isinstance(text, str), f"its {found[0]} must be a string, not {reprlib.repr(text)}")
        own_id = row.get("id", row.get("_id"))
        row.refuse_unused(SECOND_TEXTS, "join it to the text")
        self.unused |= row.unused
        return Text(number, text, own_id)

    def windows(
        self, activity: str, check: Callable[[str], object], run: Callable[[list[str]], Outputs]
    ) -> Iterator[tuple[list[Text], Outputs]]:
        """`check` raises for a text that the model cannot take. A file is checked first, and a pipe as it comes."""
        if self.path != STANDARD_INPUT and self.path.expanduser().is_file():
            checked = progress("Checking", "texts", self.texts(check))
            faults = (str(text) for text in checked if isinstance(text, RefzooError))
            listed = "\n  ".join(islice(faults, LISTED))
            require(not listed, listed)
            self.rows = self.open()
            check = str
        window: list[Text] = []
        texts = progress(activity, "texts", map(_raise_fault, self.texts(check)))
        for number, window in enumerate(groups(texts, lambda window: len(window) <= WINDOW_TEXTS)):
            if number == 0:
                self.rows.report_unused(self.unused)
            yield window, run([text.text for text in window])
        require(window or not self.keeps_places, f"{self.path}: there is no text in it, so nothing is written")

    def print(
        self,
        windows: Iterable[tuple[list[Text], Iterable[Output]]],
        describe: Callable[[Output], Mapping[str, object]],
        as_json: bool,
    ) -> None:
        """A line of JSON for each text, or one list of them. `describe` gives the fields for one text's output."""
        before = "["
        for texts, outputs in windows:
            for text, row in zip(texts, outputs, strict=True):
                own_id = {} if text.id is None else {"id": text.id}
                line = to_json({self.rows.unit: text.number, **own_id, **describe(row)})
                if not print_text(before + line if as_json else line + "\n", end=""):
                    return
                before = ",\n"
        if as_json:
            print_text("[]" if before == "[" else "]")


def _raise_fault(text: Text | RefzooError) -> Text:
    if isinstance(text, RefzooError):
        raise text
    return text


def numbers(values: Tensor) -> list[float]:
    """With just the digits that give each value back in its own dtype."""
    return [float(str(value)) for value in values.numpy()]
