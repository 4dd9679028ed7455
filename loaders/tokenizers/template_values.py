"""A caller's values on their way to the process that renders a chat template.

Data is copied there. Any other object, such as a date or a function, stays here under a number, and the template's
uses of it come back as questions. A template is a stranger's program, and an object's methods may write files. So it
can call only the functions that the caller gave, and the methods of a few harmless classes.
"""

import dataclasses
import datetime
import io
import operator
import pickle
import reprlib
from collections.abc import Callable, Mapping
from decimal import Decimal
from types import BuiltinMethodType
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from refzoo.ops.errors import require

from ..containers.json_files import MAX_DEPTH

SCALARS = (type(None), str, int, float, bool)
COPIED = (*SCALARS, bytes, dict, list, tuple, set, frozenset)
HARMLESS = (datetime.date, datetime.time, datetime.timedelta, Decimal)
# Python and Jinja act on these errors, so they keep their kind in the other process.
MEANINGFUL_ERRORS = (AttributeError, LookupError, StopIteration, TypeError, ValueError)
_SANDBOX = ImmutableSandboxedEnvironment()


@runtime_checkable
class PydanticModel(Protocol):
    """Such as a message from OpenAI's client."""

    def model_dump(self) -> dict[str, Any]: ...


def plain_data(value: object, open_records: bool = True, depth: int = 0) -> Any:
    """A copy in Python's own types, in which an object that is not data stays itself.

    With `open_records` a dataclass or a Pydantic model becomes a dict, and so loses its methods.
    """
    require(depth <= MAX_DEPTH, f"it is over {MAX_DEPTH} levels deep")

    def inner(item: object) -> Any:
        return plain_data(item, open_records, depth + 1)

    if type(value) in SCALARS or isinstance(value, type):
        return value
    if isinstance(value, Mapping):
        return {inner(key): inner(item) for key, item in value.items()}
    if isinstance(value, list):
        return [inner(item) for item in value]
    if isinstance(value, tuple) and type(value) is tuple:  # A named tuple keeps its names.
        return tuple(inner(item) for item in value)
    if isinstance(value, str):
        return str.__str__(value)  # `str` would give an enum member's name.
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, np.generic | np.ndarray):
        return inner(value.tolist())
    if open_records and isinstance(value, PydanticModel):
        return inner(value.model_dump())
    if open_records and dataclasses.is_dataclass(value):
        return {field.name: inner(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def _attribute(owner: object, name: str) -> object:
    """The sandbox judges an attribute by its owner's class, which only this process can see."""
    value = getattr(owner, name)
    if not _SANDBOX.is_safe_attribute(owner, name, value):
        raise AttributeError(name)
    return value


def _call(function: Callable[..., object], names: tuple[str, ...], *values: object) -> object:
    """The last of the values are the keywords that `names` lists."""
    positional = len(values) - len(names)
    return function(*values[:positional], **dict(zip(names, values[positional:], strict=True)))


def _json_data(value: object) -> object:
    data = list(value) if isinstance(value, tuple) else plain_data(value)
    if data is value:
        raise TypeError(f"JSON cannot hold {reprlib.repr(value)}")
    return data


# Products and powers are left out, since one of them can take any time, and this process cannot be ended.
OPERATIONS: dict[str, Callable[..., object]] = {
    "attribute": _attribute,
    "call": _call,
    "json": _json_data,
    "slice": lambda sequence, start, stop, step: sequence[start:stop:step],
    **{function.__name__: function for function in (bool, float, format, hash, int, iter, len, next, repr, str)},
    **{function.__name__: function for function in (operator.add, operator.sub, operator.contains, operator.getitem)},
    **{function.__name__: function for function in (operator.eq, operator.ge, operator.gt, operator.le, operator.lt)},
}


class Question(NamedTuple):
    """It comes as plain data, so that nothing from a template is ever unpickled."""

    operation: str
    arguments: list[tuple[bool, object]]  # True and a kept object's number, or False and a value


class KeptObjects:
    """The objects that stay here while one template renders."""

    def __init__(self, request: object) -> None:
        self._by_number: dict[object, object] = {}
        self.request = self._pickled(request)
        self._given = set(self._by_number)

    def answer(self, question: Question) -> bytes:
        """None and the result, or the kind of an error and its message."""
        arguments = [self._by_number[value] if is_kept else value for is_kept, value in question.arguments]
        try:
            if question.operation == "call":
                self._require_allowed(arguments[0])
            result = OPERATIONS[question.operation](*arguments)
            return self._pickled((None, plain_data(result, open_records=False)))
        except Exception as error:  # The caller's own code can fail in any way.
            kinds = (kind for kind in MEANINGFUL_ERRORS if isinstance(error, kind))
            return pickle.dumps((next(kinds, RuntimeError), str(error)))

    def _require_allowed(self, function: object) -> None:
        is_harmless = isinstance(function, BuiltinMethodType) and isinstance(function.__self__, HARMLESS)
        if not is_harmless and id(function) not in self._given:
            raise TypeError(f"it may not call {reprlib.repr(function)}; give it the result, or a function of your own")

    def _pickled(self, value: object) -> bytes:
        buffer = io.BytesIO()
        _Keeper(buffer, self._by_number).dump(value)
        return buffer.getvalue()


class _Keeper(pickle.Pickler):
    def __init__(self, file: io.BytesIO, kept: dict[object, object]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_id(self, value: object) -> int | None:
        if type(value) in COPIED:
            return None
        self._kept[id(value)] = value
        return id(value)
