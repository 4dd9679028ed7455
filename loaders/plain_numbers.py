"""Converts NumPy's and torch's values to Python's own, which JSON and GGUF can hold."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from refzoo.ops.errors import RefzooError


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | Tensor) and value.ndim > 0


def plain(value: object) -> object:
    """A NumPy or torch scalar as a Python number, and an array as a list. Anything else is left as it is."""
    if isinstance(value, Tensor) and value.ndim == 0 and value.dtype == torch.float32:
        value = np.float32(value.item())
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, np.floating):
        # The shortest decimal with these bits is what the caller wrote: 0.01, not 0.009999999776.
        return float(np.format_float_scientific(value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray | Tensor) else value


def json_default(value: Any) -> object:
    """The `default` for `json.dumps`. It takes arrays, their scalars, mappings, dataclasses and pydantic models."""
    if is_array(value):
        return list(value)
    # NumPy's dates and durations are refused, since they would become bare counts of nanoseconds.
    if isinstance(value, np.generic | np.ndarray | Tensor) and not isinstance(value, np.datetime64 | np.timedelta64):
        return plain(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    raise TypeError(f"not {reprlib.repr(value)}; give it as a string")


def plain_tree(value: object) -> Any:
    """A copy of `value` as JSON holds it."""
    try:
        return json.loads(json.dumps(value, default=json_default))
    except (TypeError, ValueError, RecursionError) as error:
        raise RefzooError(f"this takes only what JSON can hold ({error})") from None
