"""Takes a file of texts through a model a window at a time, so that memory stays flat, and prints the results."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from refzoo.loaders.progress import progress
from refzoo.ops.errors import RefzooError, require

from ..text_files import Text, TextFile
from .printing import print_warning, reader_has_left, to_json

# The model sorts a window's texts by length, so a larger one needs less padding.
WINDOW_TEXTS = 1024
WINDOW_CHARACTERS = 2**22
FAULTS_LISTED = 20


class Window(NamedTuple):
    places: list[Text]
    outputs: Tensor  # a row for each


@dataclass(frozen=True)
class TextJob:
    file: TextFile
    activity: str
    check: Callable[[str], object]  # It raises for a text that the model cannot take.
    run: Callable[[list[str]], Tensor]

    def windows(self) -> Iterator[Window]:
        """A file is checked whole before anything runs. A pipe is checked as it comes, and ends at its first fault."""
        total = self._check_all() if self.file.can_be_read_again else 0
        is_empty = True
        with progress(self.activity, "texts", total=total) as bar:
            for places in self._checked_windows():
                is_empty = False
                yield Window(places, self.run([str(place.text) for place in places]))
                bar.update(len(places))
        if is_empty:
            print_warning(f"{self.file.path}: there is no text in it")

    def print(self, describe: Callable[[Tensor], Mapping[str, object]], as_json: bool) -> None:
        """A line of JSON for each text, or one list of them. `describe` gives the fields for a row of outputs."""
        lines = map(to_json, self._results(describe))
        if as_json:
            _print_list(lines)
        else:
            for line in lines:
                print(line)

    def _results(self, describe: Callable[[Tensor], Mapping[str, object]]) -> Iterator[dict[str, object]]:
        for places, outputs in self.windows():
            for place, row in zip(places, outputs, strict=True):
                own_id = {} if place.id is None else {"id": place.id}
                yield {self.file.unit: place.number, **own_id, **describe(row)}
                if reader_has_left():
                    return

    def _fault(self, place: Text) -> str | None:
        try:
            if isinstance(place.text, RefzooError):
                raise place.text
            self.check(place.text)
        except RefzooError as error:
            return f"{self.file.place(place.number)}: {error}"
        return None

    def _check_all(self) -> int:
        """Counts the texts, and reports the bad ones together."""
        count = 0
        faults: list[str] = []
        for place in progress("Checking", "texts", self.file.texts()):
            count += 1
            if fault := self._fault(place):
                faults.append(fault)
            if len(faults) > FAULTS_LISTED:
                faults[-1] = "…"
                break
        if faults:
            raise RefzooError("\n  ".join(faults))
        self.file.rewind()
        return count

    def _checked_windows(self) -> Iterator[list[Text]]:
        window: list[Text] = []
        characters = 0
        for place in self.file.texts():
            is_checked = self.file.can_be_read_again and isinstance(place.text, str)
            if not is_checked and (fault := self._fault(place)):
                raise RefzooError(fault)
            window.append(place)
            characters += len(str(place.text))
            if len(window) == WINDOW_TEXTS or characters >= WINDOW_CHARACTERS:
                yield window
                window = []
                characters = 0
        if window:
            yield window

    def rows(self) -> Iterator[Tensor]:
        """The outputs alone. They have no line numbers, so lines that gave no row are pointed out."""
        count = 0
        last_line = 0
        for places, outputs in self.windows():
            count += len(places)
            last_line = places[-1].number
            yield outputs
        require(count, f"{self.file.path}: nothing is written, since that would be an empty array")
        if self.file.form in ("text", "json") and last_line > count:
            cause = f"{self.file.path}: its blank lines ({last_line - count:,}) have no row"
            print_warning(f"{cause}, so the rows after them do not have their lines' numbers")


def _print_list(items: Iterable[str]) -> None:
    before = "["
    for item in items:
        print(before + item, end="")
        before = ",\n"
    print("[]" if before == "[" else "]")


def numbers(values: Tensor) -> list[float]:
    """With just the digits that give each value back in its own dtype."""
    return [float(str(value)) for value in values.numpy()]
