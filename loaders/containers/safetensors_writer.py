"""Writes a safetensors file, one tensor at a time. The package's own writer needs them all in memory."""

import json
from collections.abc import Mapping
from math import prod
from pathlib import Path

import torch

from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import require

from .gguf_writer import Entry, cast

ALIGNMENT = 8


def kind_of(dtype: torch.dtype) -> str:
    kinds = [kind for kind, own in PLAIN_TYPES.items() if own == dtype]
    require(kinds, f"refzoo does not store tensors of {dtype}")
    return kinds[0]


def write_safetensors(path: Path, tensors: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    # With the widest types first, each tensor is aligned for its own.
    names = sorted(tensors, key=lambda name: (-PLAIN_TYPES[tensors[name].kind].itemsize, name))
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        shape, kind, *_ = tensors[name]
        start = end
        end += prod(shape) * PLAIN_TYPES[kind].itemsize
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), default=int).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            entry = tensors[name]
            values = cast(name, entry.values(), PLAIN_TYPES[entry.kind])
            require(values.shape == entry.shape, f"{name} is {list(values.shape)}, not {list(entry.shape)}")
            file.write(values.unsqueeze(-1).view(torch.uint8).numpy().data)
