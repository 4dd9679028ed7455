"""Tensors from the arrays of other libraries, and from the dicts in which a Python port holds them."""

import os
from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import RefzooError, blame, require

from .inputs import PassNames
from .numpy_files import is_bfloat16, read_numpy, require_real

HIDDEN_STATES = "hidden_states"
CACHE_KEYS = ("past_key_values", "cache")  # transformers' output has one, which is no array.


@runtime_checkable
class ArrayLike(Protocol):
    """An array of PyTorch, NumPy or JAX. Unlike a list, it has a shape."""

    @property
    def shape(self) -> Sequence[int]: ...


def as_tensor(given: object) -> Tensor:
    if isinstance(given, Tensor):
        return given.detach().cpu()
    try:
        values = np.asarray(given)
    except ValueError:
        raise RefzooError("its rows differ in length") from None
    require_real(values.dtype)
    if is_bfloat16(values.dtype):
        return torch.from_numpy(values.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("=")))


def read_array(given: ArrayLike | Source, name: str) -> Tensor:
    """An array, or the one in a NumPy file. `name` is the argument's."""
    if not isinstance(given, str | os.PathLike):
        with blame(name):
            return as_tensor(given)
    path = user_path(given)
    arrays = list(read_numpy(path, expected_values=0).values())
    require(len(arrays) == 1, f"{path}: it must hold one array, and has {len(arrays)}")
    return as_tensor(arrays[0])


def from_mapping(tensors: Mapping[str, object], pass_names: PassNames) -> dict[str, Tensor]:
    """Tensors or arrays; or lists of them, one for each call, as `refzoo.capture` gives; or transformers' output."""
    found = {}
    calls = (list, tuple) if HIDDEN_STATES in tensors else (list,)  # `generate` has its logits in a tuple.
    for key, given in tensors.items():
        name = str(key)
        with blame(repr(key)):
            if name in CACHE_KEYS or (name == "text" and isinstance(given, str)):
                found[name] = torch.empty(0)  # It is named as ignored.
            elif name.endswith(HIDDEN_STATES) and isinstance(given, list | tuple) and _are_calls(given):
                found |= _hidden_states(name, given, pass_names)
            elif isinstance(given, calls) and _are_calls(given):
                for number, call in enumerate(given):
                    found[pass_names.prefix(number) + name] = as_tensor(_first_output(call))
            else:
                found[name] = as_tensor(given)
    return found


def _hidden_states(name: str, given: Sequence[object], pass_names: PassNames) -> dict[str, Tensor]:
    """A forward pass gives a tuple of arrays, and `generate` such a tuple for each pass."""
    passes = [one for one in given if isinstance(one, tuple)] or [tuple(given)]
    return {
        f"{pass_names.prefix(number)}{name}.{index}": as_tensor(values)
        for number, one in enumerate(passes)
        for index, values in enumerate(one)
    }


def _are_calls(items: Sequence[object]) -> bool:
    """Whether the items are what modules gave, and not rows of numbers."""
    return all(map(_is_call, items))


def _is_call(item: object) -> bool:
    if isinstance(item, tuple):
        return not item or not isinstance(item[0], int | float)
    return isinstance(item, Mapping) or (isinstance(item, ArrayLike) and not isinstance(item, np.generic))


def _first_output(call: object) -> object:
    outputs = tuple(call.values()) if isinstance(call, Mapping) else call
    if not isinstance(outputs, tuple):
        return outputs
    require(outputs, "a call has no output")
    return outputs[0]
