"""A row's fields: their names, their values as people type them, and which of them nothing has read."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from refzoo.arguments import require_number
from refzoo.loaders.containers.json_files import parse_json
from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import RefzooError, blame, require

Columns = Mapping[str, str | None]  # From a field to the data's name for it, or to None to leave the field out.
COLUMN_ADVICE = "To read a field from another column, give --column FIELD=NAME (in Python, columns=)"
SECOND_TEXTS = ("text_pair", "text2", "sentence2", "premise", "hypothesis")
HEAVIEST = 1e6  # of a weight
YES = ("true", "yes", "y", "1")
NO = ("false", "no", "n", "0")


class Fields(Mapping[str, Any]):
    """A row that knows which of its fields have been read. Asking whether it has one reads nothing.

    An ambiguous value is held as its error, so that it stops only a task that reads it.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self.unused = dict.fromkeys(given)

    def __getitem__(self, name: str) -> Any:
        self.unused.pop(name, None)
        value = self._given[name]
        if isinstance(value, RefzooError):
            raise value
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._given

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def leave(self, name: str) -> None:
        """Counts a part of a field as unused."""
        self.unused[name] = None

    def refuse_unused(self, names: Iterable[str], advice: str) -> None:
        """For the fields that would change the result if they were used."""
        for name in names:
            if name in self.unused and self._given[name] not in ("", [], {}):
                raise RefzooError(f"its {name} would not be used; {advice}, or leave it out with --column {name}=")

    def json(self, name: str) -> Any:
        """A list or an object. A table's cell holds one as text."""
        value = self.get(name)
        with blame(name):
            return parse_json(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value

    def number(self, name: str, default: float, most: float = math.inf) -> float:
        value = self.get(name, default)
        if isinstance(value, str):
            with suppress(ValueError):
                value = float(value)
        return require_number(name, value, allow_zero=True, most=most)

    def yes_or_no(self, name: str, default: bool) -> bool:
        answer = boolean(self.get(name, default))
        require(answer is not None, f"{name} must be true or false, not {self.get(name)!r}")
        return bool(answer)


def boolean(value: object) -> bool | None:
    """None where the value is neither a yes nor a no."""
    word = str(plain(value)).strip().lower()
    return word in YES if word in YES + NO else None


def column_name(name: object) -> str:
    return str(name).strip().lower()


def checked_columns(columns: Columns | None) -> dict[str, str | None]:
    require(isinstance(columns, Mapping | None), "columns maps a field to its column, as {'text': 'sentence'}")
    return {column_name(field): column_name(column) if column else None for field, column in (columns or {}).items()}


def field_names(names: Sequence[str], columns: Columns) -> list[str]:
    """The field that each column holds. A column whose field is left out, or is read from another, gets ""."""
    fields = {column: field for field, column in columns.items()}
    return [fields.get(name, "" if name in columns else name) for name in names]


def row_of(cells: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    """The cells under their columns' names, in lower case."""
    row: dict[str, Any] = {}
    for key, value in cells:
        name = column_name(key)
        row[name] = RefzooError(f"two columns are named {name}; rename one") if name in row else value
    return row


def under_our_names(row: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """A null stands for a field that is absent, since a table has every column in every row."""
    fields = field_names(list(row), columns)
    return {field: value for field, value in zip(fields, row.values(), strict=True) if field and not _is_null(value)}


def _is_null(value: object) -> bool:
    """pandas leaves NaN in an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))
