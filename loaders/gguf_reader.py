"""Reads one GGUF file's header. `gguf.GGUFReader` makes an array of every string, which takes seconds."""

import math
import os
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np

from refzoo.ops.blocks import block_size
from refzoo.ops.errors import RefzooError, require

from .magic import container_kind
from .stored import Stored, check_extents

FLOAT32, STRING, ARRAY = 6, 8, 9
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", FLOAT32: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
KINDS = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
# Far above any real file. They keep a corrupt count that happens to fit a large file from costing seconds.
MAX_HEADER = 256 * 2**20
MAX_ITEMS = 2**21
ROPE_FACTORS = "rope_freqs.weight"  # part of the config, which must be readable where no weights are downloaded


def read_gguf(file: BinaryIO, path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata and the tensors. Arrays of numbers are numpy's."""
    require(container_kind(file) == "GGUF", "this is a safetensors file, where a GGUF was expected")
    cursor = _Cursor(file)
    cursor.take(4)
    version = cursor.scalar("I")
    require(version & 0xFFFF or not version, "this GGUF is big-endian; convert it with gguf-convert-endian")
    require(version in (2, 3), f"GGUF version {version} is not supported; versions 2 and 3 are")
    tensor_count, key_count = cursor.count("tensors", 24), cursor.count("metadata keys", 13)

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string()
        require(key not in metadata, f"the key {key[:80]!r} stands twice; the header is corrupt")
        metadata[key] = cursor.value(cursor.scalar("I"))
    tensors: dict[str, Stored] = {}
    for _ in range(tensor_count):
        tensor = cursor.tensor(path)
        require(tensors.setdefault(tensor.name, tensor) is tensor, f"the tensor {tensor.name[:80]!r} stands twice")

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    require(type(alignment) is int and alignment > 0 and alignment.bit_count() == 1, "general.alignment is corrupt")
    start = -(-file.tell() // alignment) * alignment
    for name, tensor in tensors.items():
        require(tensor.offset % alignment == 0, f"{name[:80]} has a misaligned offset; the header is corrupt")
        tensors[name] = replace(tensor, offset=start + tensor.offset)
    check_extents(tensors.values(), cursor.size)
    if (factors := tensors.get(ROPE_FACTORS)) and factors.nbytes < 2**16:
        file.seek(factors.offset)
        tensors[ROPE_FACTORS] = replace(factors, held=file.read(factors.nbytes))
    return metadata, tensors


class _Cursor:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, file.seek(0, os.SEEK_END)
        self.left = min(self.size, MAX_HEADER)
        file.seek(0)

    def take(self, count: int) -> bytes:
        self.left -= count
        if self.left < 0:
            raise RefzooError("the header runs past its end, so the file is cut short or corrupt; download it again")
        return self.file.read(count)

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def count(self, what: str, least_bytes: int) -> int:
        count = self.scalar("Q")
        fits = count <= MAX_ITEMS and count * least_bytes <= self.left
        require(fits, f"the header counts {count:,} {what}, so the file is cut short or corrupt; download it again")
        return count

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == FLOAT32:  # the shortest decimal with these bits is what the writer meant: 1e-06, not 9.99999997e-07
            return float(str(np.float32(self.scalar("f"))))
        if kind in SCALARS:
            return self.scalar(SCALARS[kind])
        if kind == STRING:
            return self.string()
        require(kind == ARRAY and depth < 8, f"a metadata value has the unknown type {kind}; the header is corrupt")
        item = self.scalar("I")
        if item in SCALARS:
            dtype = np.dtype("<" + SCALARS[item])
            return np.frombuffer(self.take(self.scalar("Q") * dtype.itemsize), dtype)
        count = self.count("items in a list", 8)
        return [self.string() if item == STRING else self.value(item, depth + 1) for _ in range(count)]

    def tensor(self, path: Path) -> Stored:
        name, axes = self.string(), self.scalar("I")
        require(axes <= 8, f"the tensor {name[:80]!r} has {axes} axes; the header is corrupt")
        shape = tuple(reversed([self.scalar("Q") for _ in range(axes)]))
        code, offset = self.scalar("I"), self.scalar("Q")
        if code not in KINDS:  # `inspect` can still list it; reading it is refused
            return Stored(name, path, offset, 0, f"unknown block type {code}", shape)
        values, size = block_size(KINDS[code])
        require(math.prod(shape[-1:]) % values == 0, f"the rows of {name[:80]} are not whole {KINDS[code]} blocks")
        return Stored(name, path, offset, math.prod(shape) // values * size, KINDS[code], shape)
