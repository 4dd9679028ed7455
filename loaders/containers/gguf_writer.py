"""Writes a GGUF, one tensor at a time."""

from collections.abc import Callable, Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGUFValueType as Type
from torch import Tensor

from refzoo.loaders.plain_numbers import is_array, plain
from refzoo.loaders.progress import progress
from refzoo.ops.blocks import PLAIN_TYPES, block_size
from refzoo.ops.errors import require
from refzoo.ops.grids import quantize_q6_k

from .gguf_reader import SCALARS, ValueType

BLOCK_KINDS = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")  # those that `gguf` can quantise
LARGEST_BLOCK_VALUE = 8 * 65504  # A block's scale is a float16, and Q4_0's codes reach 8.
BLOCKS_AT_ONCE = 1024  # This many Q6_K blocks fit the CPU's cache.
_SCALARS = {bool: Type.BOOL, int: Type.UINT32, float: Type.FLOAT32, str: Type.STRING}
_ITEM_TYPES = {np.dtype("<" + code): kind for kind, code in SCALARS.items()}


class TypedValue(NamedTuple):
    value: Any
    type: ValueType


class Entry(NamedTuple):
    shape: tuple[int, ...]
    kind: str
    values: Callable[[], Tensor]
    is_encoded: bool = False  # `values` gives the exact bytes to store.


def plain_entry(values: Tensor, kind: str = "F32") -> Entry:
    return Entry(tuple(values.shape), kind, lambda: values)


def write_gguf(path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, Entry]) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        _add_key(writer, key, value if is_array(value) else plain(value))
    for name, (shape, kind, *_) in tensors.items():
        values, size = block_size(kind)
        nbytes = prod(shape) // values * size
        writer.add_tensor_info(name, shape, np.dtype(np.float32), nbytes, gguf.GGMLQuantizationType[kind])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, entry in progress("Writing", "tensors", tensors.items()):
            data = entry.values().numpy() if entry.is_encoded else _encode(name, entry.values(), entry.kind)
            writer.write_tensor_data(data)
    finally:
        writer.close()


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """Unless it is a `TypedValue`, a value's Python type sets its type. None and empty lists are left out."""
    if isinstance(value, TypedValue):
        listed = _as_lists(value.value)
        if not _has_empty_list(listed):
            writer.add_key_value(key, listed, value.type.kind, value.type.item_kind)
    elif type(value) is int and not 0 <= value < 2**32:
        writer.add_int64(key, value)
    elif type(value) in _SCALARS:
        writer.add_key_value(key, value, _SCALARS[type(value)])
    elif isinstance(value, np.ndarray) and value.size:
        writer.add_key_value(key, value.tolist(), Type.ARRAY, _ITEM_TYPES[value.dtype])
    elif value is not None and len(value):
        writer.add_array(key, _as_lists(value))


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else plain(value)


def _has_empty_list(value: object) -> bool:
    """The `gguf` package cannot write one."""
    return isinstance(value, list) and (not value or any(map(_has_empty_list, value)))


def cast(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` on the CPU in `dtype`, which must be able to hold them."""
    stored = values.detach().to("cpu", dtype).contiguous()
    if dtype == torch.float16 and stored.isinf().any():
        require(values.isinf().any(), f"{name} has values too large for F16; use BF16 or F32")
    return stored


def _encode(name: str, values: Tensor, kind: str) -> np.ndarray:
    if kind in PLAIN_TYPES:
        return cast(name, values, PLAIN_TYPES[kind]).flatten().view(torch.uint8).numpy()
    rows = cast(name, values, torch.float32)
    require(rows.abs().max() < LARGEST_BLOCK_VALUE, f"{name} has values that are not finite, or too large for {kind}")
    if kind == "Q6_K":
        return torch.cat([quantize_q6_k(blocks) for blocks in rows.view(-1, 256).split(BLOCKS_AT_ONCE)]).numpy()
    return gguf.quantize(rows.numpy(), gguf.GGMLQuantizationType[kind])
