"""A data row's fields: their names, their values as people type them, and which of them nothing has read."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from refzoo.loaders.containers.json_files import parse_json
from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import blame, require

from ..arguments import require_number

Columns = Mapping[str, str]  # from a field of ours to the data's name for it
FIELDS = frozenset(
    """
    audio chat_template_kwargs completion conversations documents enable_thinking history input instruction
    instructions label language messages options output prompt punctuation questions sample_rate sampling_rate split
    state system task_type teacher_probs text tools weight
    """.split()  # noqa: SIM905
)
HEAVIEST = 1e6  # of a weight
YES = ("true", "yes", "y", "1")
NO = ("false", "no", "n", "0")


class Fields(Mapping[str, Any]):
    """A row that knows which of its fields have been read. Asking whether it has one reads nothing."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self.unused = dict.fromkeys(given)

    def __getitem__(self, name: str) -> Any:
        self.unused.pop(name, None)
        return self._given[name]

    def __contains__(self, name: object) -> bool:
        return name in self._given

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def leave(self, name: str) -> None:
        """Counts a part of a field as unused."""
        self.unused[name] = None

    def json(self, name: str) -> Any:
        """A list or an object. A table's cell holds one as text."""
        value = self.get(name)
        with blame(name):
            return parse_json(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value

    def number(self, name: str, default: float, most: float) -> float:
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


def checked_columns(columns: Columns | None) -> dict[str, str]:
    """A pair may also stand the other way round, as pandas renames."""
    require(isinstance(columns, Mapping | None), "columns maps a field to its column, as {'text': 'sentence'}")
    checked = {}
    for key, value in (columns or {}).items():
        field, column = column_name(key), column_name(value)
        if field not in FIELDS:
            field, column = column, field
        known = ", ".join(sorted(FIELDS))
        require(field in FIELDS, f"columns: neither {key!r} nor {value!r} is a field of a row; there are {known}")
        require(field not in checked, f"columns: two columns are given for {field}")
        checked[field] = column
    return checked


def renaming(columns: Columns, names: Collection[str]) -> dict[str, str]:
    """The new name of each of `names` that changes. One whose place is taken gets a name that no task reads."""
    changes = {}
    for field, column in columns.items():
        if column in names:
            changes[column] = field
        elif field in names and column in FIELDS:  # Both are names of ours, and only the other way round fits.
            changes[field] = column
    displaced = [name for name in changes.values() if name in names and name not in changes]
    return changes | {name: f"{name} (the data's own)" for name in displaced}


def under_our_names(row: Mapping[Any, Any], columns: Columns) -> dict[str, Any]:
    """A null stands for a field that is absent, since a table has every column in every row."""
    named = {}
    for key, value in row.items():
        name = column_name(key)
        named[str(key) if name in row or name in named else name] = value
    changes = renaming(columns, named)
    return {changes.get(name, name): value for name, value in named.items() if not _is_null(value)}


def _is_null(value: object) -> bool:
    """pandas leaves NaN in an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))
