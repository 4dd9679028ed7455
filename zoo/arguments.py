"""Checks on the numbers and lists that callers give."""

import math
import operator
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import SupportsIndex, cast

from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import RefzooError, require


def require_count(name: str, value: object, least: int = 1) -> int:
    with suppress(TypeError):
        number = operator.index(cast(SupportsIndex, value))
        if number >= least and not isinstance(plain(value), bool | list):  # These can have an index too.
            return number
    raise RefzooError(f"{name} must be a whole number of {least} or more, not {value!r}")


def require_number(name: str, value: object, allow_zero: bool = False, most: float = math.inf) -> float:
    """A finite number above 0. A whole number stays an `int`, since a checkpoint's name hashes its `repr`."""
    number = plain(value)
    if isinstance(number, int | float):
        large_enough = number >= 0 if allow_zero else number > 0
        if large_enough and number <= most and number != math.inf:
            return number
    wanted = "a number of 0 or more" if allow_zero else "a positive number"
    if most != math.inf:
        wanted += f", at most {most:g}"
    raise RefzooError(f"{name} must be {wanted}, not {value!r}")


def require_list(given: object, unit: str = "text") -> None:
    """A loop over a DataFrame or a mapping would give the names of its columns."""
    is_table = isinstance(given, Mapping) or any(hasattr(type(given), name) for name in ("columns", "column_names"))
    wanted = f"give a list of {unit}s"
    require(not is_table, f'{wanted}, not a {type(given).__name__}; pass one column, such as table["text"]')
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | set | frozenset)
    require(is_list, f"{wanted}, not {reprlib.repr(given)}")


def are_ids(given: object, vocabulary: int, context: int) -> bool:
    """Whether it is a row of token ids that a model of these sizes can run."""
    if not isinstance(given, list) or not 0 < len(given) <= context:
        return False
    return all(type(token) is int and 0 <= token < vocabulary for token in given)
