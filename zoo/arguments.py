"""Checks on the numbers that callers give."""

import math
from numbers import Integral, Real

from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import RefzooError


def require_count(name: str, value: object, least: int = 1) -> int:
    number = plain(value)
    if isinstance(number, Integral) and not isinstance(number, bool) and int(number) >= least:
        return int(number)
    raise RefzooError(f"{name} must be a whole number of {least} or more, not {value!r}")


def require_number(name: str, value: object, allow_zero: bool = False, most: float = math.inf) -> float:
    """A finite number above 0. A whole number stays an `int`, since a checkpoint's name hashes its `repr`."""
    number = plain(value)
    if isinstance(number, Real) and not isinstance(number, int):
        number = float(number)
    if isinstance(number, int | float):
        large_enough = number >= 0 if allow_zero else number > 0
        if large_enough and number <= most and number != math.inf:
            return number
    wanted = "a number of 0 or more" if allow_zero else "a positive number"
    if most != math.inf:
        wanted += f", at most {most:g}"
    raise RefzooError(f"{name} must be {wanted}, not {value!r}")
