"""Numbers as callers give them. NumPy's and torch's become Python's, which JSON and `repr` write alike."""

import math
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor

from refzoo.ops.errors import RefzooError


def plain(value: object) -> object:
    """A NumPy scalar, or an array or a tensor with no axes, as Python's own. Anything else is left as it is."""
    if isinstance(value, Tensor) and value.ndim == 0:
        return plain(np.float32(value.item())) if value.dtype == torch.float32 else value.item()
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return plain(value[()])
    if isinstance(value, np.floating):
        # The shortest decimal with these bits is what the caller wrote: 0.01, not 0.009999999776.
        return float(np.format_float_scientific(value))
    if isinstance(value, np.generic):
        return value.item()
    return value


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
