"""NumPy's and torch's numbers as Python's, which JSON, a GGUF and `repr` write alike."""

from dataclasses import fields, is_dataclass, replace
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

Tree = TypeVar("Tree")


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


def plain_tree(tree: Tree) -> Tree:
    """A copy of a config or of JSON in which every number is `plain`, and every array a list."""
    return cast(Tree, _plain_branch(tree))


def _plain_branch(value: object) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        given = [field.name for field in fields(value) if field.init]
        return replace(value, **{name: _plain_branch(getattr(value, name)) for name in given})
    if isinstance(value, dict):
        return {plain(key): _plain_branch(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_plain_branch, value))
    if isinstance(value, list) or is_array(value):
        return list(map(_plain_branch, cast(list[object], value)))
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value  # Its `item` can be a bare count of nanoseconds.
    return plain(value)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | Tensor) and value.ndim > 0
