"""Writes a GGUF, one tensor at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGUFValueType as Type
from torch import Tensor

from refzoo.ops.blocks import PLAIN_TYPES, block_size
from refzoo.ops.errors import require

from .checkpoint import Export
from .progress import progress
from .settings import FORMAT_VERSION
from .sources import Gguf

BLOCK_KINDS = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")  # those that `gguf` can quantise
_SCALARS = {bool: Type.BOOL, int: Type.UINT32, float: Type.FLOAT32, str: Type.STRING}
_ABOUT_THE_FILE = ("architecture", "alignment", "file_type", "quantization_version", "type", "quantized_by")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    kind: str
    values: Callable[[], Tensor]


def plain_entry(values: Tensor, kind: str = "F32") -> Entry:
    return Entry(tuple(values.shape), kind, lambda: values)


def entries(export: Export, file_name: Callable[[str], str], kind_of: Callable[[str], str]) -> dict[str, Entry]:
    """The export's tensors under the file's names. Vectors are F32, and rows that are not whole blocks F16."""
    found = {}
    for name, shape in export.shapes.items():
        kind = kind_of(name) if len(shape) > 1 else "F32"
        fits = prod(shape[-1:]) % block_size(kind)[0] == 0
        found[file_name(name)] = Entry(shape, kind if fits else "F16", partial(export.tensor, name))
    return found


def descriptive_metadata(file: Gguf) -> dict[str, Any]:
    """The `general.` keys that describe the model, and so go along when it is saved again."""
    file.settings("refzoo.").check_version()
    return describing(file.settings("general.").values)


def describing(metadata: Mapping[str, Any]) -> dict[str, Any]:
    def storable(value: Any) -> bool:
        return type(value) in _SCALARS or (type(value) is list and all(type(item) is str for item in value))

    return {key: value for key, value in metadata.items() if storable(value) and key not in _ABOUT_THE_FILE}


def general_keys(export: Export) -> dict[str, Any]:
    file_type = gguf.LlamaFileType["ALL_F32" if export.kind == "F32" else f"MOSTLY_{export.kind}"]
    general = describing(export.metadata) | {
        "type": "model",
        "file_type": int(file_type),
        "quantization_version": gguf.GGML_QUANT_VERSION,
    }
    return {f"general.{key}": value for key, value in general.items()} | {"refzoo.format_version": FORMAT_VERSION}


def write_gguf(path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, Entry]) -> None:
    """A value's Python type sets its type in the file. None and empty values are left out."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if type(value) is int and not 0 <= value < 2**32:
            writer.add_int64(key, value)
        elif type(value) in _SCALARS:
            writer.add_key_value(key, value, _SCALARS[type(value)])
        elif value is not None and len(value):
            writer.add_array(key, value.tolist() if isinstance(value, np.ndarray) else value)
    for name, (shape, kind, _) in tensors.items():
        values, size = block_size(kind)
        writer.add_tensor_info(
            name, shape, np.dtype(np.float32), prod(shape) // values * size, gguf.GGMLQuantizationType[kind]
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, entry in progress("Writing", "tensors", tensors.items()):
            writer.write_tensor_data(_encode(name, entry.values(), entry.kind))
    finally:
        writer.close()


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
    require(rows.abs().max() < 8 * 65504, f"{name} has values that are not finite, or too large for {kind}")
    return gguf.quantize(rows.numpy(), gguf.GGMLQuantizationType[kind])
