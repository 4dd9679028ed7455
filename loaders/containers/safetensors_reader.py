"""Reads one safetensors file's header. Its tensors are then read like a GGUF's, a piece at a time."""

import math
import os
from pathlib import Path
from typing import Any, BinaryIO

from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import blame, require

from .json_files import MAX_BYTES, parse_json
from .magic import container_kind
from .settings import Settings
from .stored import Stored, Version, check_extents, version_of


def read_safetensors(file: BinaryIO, path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata and the tensors."""
    version = version_of(file)
    require(container_kind(file) == "safetensors", "this is a GGUF, where a safetensors file was expected")
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    fits = length <= min(size - 8, MAX_BYTES)
    require(fits, f"the header claims {length:,} bytes, so the file is cut short or corrupt; download it again")
    with blame("the header is corrupt"):
        header = Settings(parse_json(file.read(length)))
        names = [name for name in header.values if name != "__metadata__"]
        tensors = {name: _tensor(name, header.section(name), path, version, 8 + length) for name in names}
        metadata = header.section("__metadata__").values
    check_extents(tensors.values(), size)
    return metadata, tensors


def open_safetensors(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    with blame(path), path.open("rb") as file:
        return read_safetensors(file, path)


def _tensor(name: str, entry: Settings, path: Path, version: Version | None, start: int) -> Stored:
    kind = entry.get("dtype", str)
    shape = entry.get("shape", list)
    extent = entry.get("data_offsets", list)
    sound = len(extent) == 2 and len(shape) <= 8 and all(type(n) is int and n >= 0 for n in shape + extent)
    require(sound and extent[0] <= extent[1], f"{name} has a bad shape or bad offsets")
    nbytes = extent[1] - extent[0]
    if kind in PLAIN_TYPES:
        require(nbytes == math.prod(shape) * PLAIN_TYPES[kind].itemsize, f"the size of {name} does not fit its shape")
    else:
        kind = f"safetensors {kind}"  # The prefix keeps the name from being taken for a ggml block type.
    return Stored(name, path, start + extent[0], nbytes, kind, tuple(shape), version=version)
