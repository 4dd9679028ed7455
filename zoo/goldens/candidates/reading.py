"""A port's tensors, from Python values and from files of arrays."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refzoo.goldens.record.arithmetic import Arithmetic
from refzoo.goldens.record.arrays import ArrayLike, as_tensor, read_numpy
from refzoo.goldens.record.inputs import MASK_KEY, PROMPT_KEYS, TOKEN_KEYS, PassNames
from refzoo.goldens.record.keys import is_choices
from refzoo.goldens.record.runs import Run
from refzoo.goldens.record.stored_golden import Golden
from refzoo.ops.errors import blame, require

from .names import HIDDEN_STATES
from .replies import Reply, is_reply, parse_reply

RAW = ".bin"
CACHE_KEYS = ("past_key_values", "cache")  # transformers' output has one, which is no array.


@dataclass(frozen=True)
class Candidate:
    tensors: dict[str, Tensor]
    arithmetic: Arithmetic | None = None  # where the backend is known
    differences: Callable[[Run], AbstractContextManager[object]] = nullcontext  # makes the reference differ as it does
    note: str = ""
    reply: Reply | None = None  # where the port gave tokens, and no tensors


def from_value(value: object, golden: Golden) -> Candidate:
    if _holds_arrays(value):
        value = {HIDDEN_STATES: value}
    if isinstance(value, Mapping):
        has_tensors = any(key in golden.stored or _holds_arrays([given]) for key, given in value.items())
        if has_tensors or not is_reply(value):
            return Candidate(from_mapping(value, golden.about.run_class.pass_names))
    return Candidate({}, reply=parse_reply(value))


def _holds_arrays(value: object) -> bool:
    """Whether it is a list of arrays, or of tuples of them."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return (isinstance(value[0], ArrayLike) and bool(value[0].shape)) or _holds_arrays(value[0])


def read_arrays(paths: Sequence[Path], expected_values: int) -> dict[str, Tensor]:
    """The tensors of .npz, .npy and raw .bin files."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        is_raw = path.suffix.lower() == RAW
        arrays = {path.stem: as_tensor(_read_raw(path))} if is_raw else read_numpy(path, expected_values)
        for key, values in arrays.items():
            require(key not in tensors, f"{key!r} is saved twice; remove {path.name} or the other file")
            tensors[key] = values
    return tensors


def array_files(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.suffix.lower() in (".npy", RAW) and path.is_file())


def _read_raw(path: Path) -> np.ndarray:
    """float32 values, or for ids also int32, which as float32 would be too small to be whole numbers."""
    with blame(path):
        require(path.stat().st_size % 4 == 0, "its size is not that of a whole number of float32 values")
        values = np.fromfile(path, "<f4")
    holds_ids = path.stem.endswith((*PROMPT_KEYS, *TOKEN_KEYS, MASK_KEY)) or is_choices(path.stem)
    return values.view("<i4") if holds_ids and np.any(values != np.trunc(values)) else values


def from_mapping(tensors: Mapping[str, object], pass_names: PassNames) -> dict[str, Tensor]:
    """Tensors or arrays; or lists of them, one for each call, as `refzoo.capture` gives; or transformers' output."""
    found = {}
    calls = (list, tuple) if HIDDEN_STATES in tensors else (list,)  # `generate` has its logits in a tuple.
    for key, given in tensors.items():
        name = str(key)
        with blame(repr(key)):
            if name in CACHE_KEYS or (name == "text" and isinstance(given, str)):
                found[name] = torch.empty(0)  # The report lists it as ignored.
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
