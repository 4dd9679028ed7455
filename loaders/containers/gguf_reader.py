"""Reads one GGUF file's header. `gguf.GGUFReader` makes an array of every string, which takes seconds."""

import math
import os
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

from refzoo.ops.blocks import block_size
from refzoo.ops.errors import RefzooError, require

from .magic import container_kind
from .stored import Stored, check_extents, version_of

# The code of each type of number, for `struct` and numpy.
SCALARS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
VALUE_KINDS = {kind.value: kind for kind in GGUFValueType}
KINDS = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
# These are far above any real file. They keep a corrupt count that fits a large file from costing seconds.
MAX_HEADER = 256 * 2**20
MAX_ITEMS = 2**21
MAX_NESTING = 8
ROPE_FACTORS = "rope_freqs.weight"
SHORT_FACTORS = "rope_factors_short.weight"
LONG_FACTORS = "rope_factors_long.weight"
# These are part of the config, which must be readable where no weights are downloaded.
CONFIG_TENSORS = (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS)
PAST_THE_END = "the header runs past its end, so the file is cut short or corrupt; download it again"


class ValueType(NamedTuple):
    """The type that a metadata value has in its file."""

    kind: GGUFValueType
    item_kind: GGUFValueType | None = None  # of an array's items
    inner: tuple["ValueType", ...] = ()  # of each item, where the items are arrays


class Metadata(dict[str, Any]):
    """A GGUF's values by key. `types` has the same keys."""

    def __init__(self) -> None:
        super().__init__()
        self.types: dict[str, ValueType] = {}


def read_gguf(file: BinaryIO, path: Path) -> tuple[Metadata, dict[str, Stored]]:
    """The metadata and the tensors. Arrays of numbers are numpy's."""
    file_version = version_of(file)
    require(container_kind(file) == "GGUF", "this is a safetensors file, where a GGUF was expected")
    cursor = _Cursor(file)
    cursor.take(4)
    version = cursor.unsigned(4)
    require(version & 0xFFFF or not version, "this GGUF is big-endian; convert it with gguf-convert-endian")
    require(version in (2, 3), f"GGUF version {version} is not supported; versions 2 and 3 are")
    tensor_count = cursor.count("tensors", least_bytes=24)
    key_count = cursor.count("metadata keys", least_bytes=13)

    metadata = Metadata()
    for _ in range(key_count):
        key = cursor.string()
        require(key not in metadata, f"the key {key[:80]!r} appears twice; the header is corrupt")
        metadata[key], metadata.types[key] = cursor.value(cursor.value_kind())
    tensors: dict[str, Stored] = {}
    for _ in range(tensor_count):
        tensor = cursor.tensor(path)
        require(tensor.name not in tensors, f"the tensor {tensor.name[:80]!r} appears twice")
        tensors[tensor.name] = tensor

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    require(type(alignment) is int and alignment > 0 and alignment.bit_count() == 1, "general.alignment is corrupt")
    start = math.ceil(file.tell() / alignment) * alignment
    for name, tensor in tensors.items():
        require(tensor.offset % alignment == 0, f"{name[:80]} has a misaligned offset; the header is corrupt")
        tensors[name] = replace(tensor, offset=start + tensor.offset, version=file_version)
    check_extents(tensors.values(), cursor.size)
    for name in CONFIG_TENSORS:
        factors = tensors.get(name)
        if factors and factors.nbytes < 2**16:
            file.seek(factors.offset)
            tensors[name] = replace(factors, held=file.read(factors.nbytes))
    return metadata, tensors


class _Cursor:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.size = file.seek(0, os.SEEK_END)
        self.left = min(self.size, MAX_HEADER)
        file.seek(0)

    def take(self, count: int) -> bytes:
        self.left -= count
        require(self.left >= 0, PAST_THE_END)
        return self.file.read(count)

    def unsigned(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def number(self, kind: GGUFValueType) -> float:
        layout = "<" + SCALARS[kind]
        (number,) = struct.unpack(layout, self.take(struct.calcsize(layout)))
        if kind == GGUFValueType.FLOAT32:
            # The shortest decimal with these bits is what the writer meant: 1e-06, not 9.99999997e-07.
            return float(str(np.float32(number)))
        return number

    def string(self) -> str:
        return self.take(self.unsigned(8)).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, and a call of `string` for each would take three times as long."""
        read = self.file.read
        texts = []
        left = self.left
        for _ in range(count):
            length = int.from_bytes(read(8), "little")
            left -= 8 + length
            if left < 0:
                raise RefzooError(PAST_THE_END)
            texts.append(read(length).decode(errors="replace"))
        self.left = left
        return texts

    def count(self, what: str, least_bytes: int) -> int:
        count = self.unsigned(8)
        fits = count <= MAX_ITEMS and count * least_bytes <= self.left
        require(fits, f"the header counts {count:,} {what}, so the file is cut short or corrupt; download it again")
        return count

    def value_kind(self) -> GGUFValueType:
        code = self.unsigned(4)
        require(code in VALUE_KINDS, f"a metadata value has the unknown type {code}; the header is corrupt")
        return VALUE_KINDS[code]

    def value(self, kind: GGUFValueType) -> tuple[object, ValueType]:
        if kind == GGUFValueType.ARRAY:
            return self.array(depth=0)
        if kind == GGUFValueType.STRING:
            return self.string(), ValueType(kind)
        return self.number(kind), ValueType(kind)

    def array(self, depth: int) -> tuple[object, ValueType]:
        require(depth < MAX_NESTING, f"a metadata value nests over {MAX_NESTING} lists; the header is corrupt")
        item_kind = self.value_kind()
        value_type = ValueType(GGUFValueType.ARRAY, item_kind)
        if item_kind in SCALARS:
            dtype = np.dtype("<" + SCALARS[item_kind])
            return np.frombuffer(self.take(self.unsigned(8) * dtype.itemsize), dtype), value_type
        count = self.count("items in a list", least_bytes=8)
        if item_kind == GGUFValueType.STRING:
            return self.strings(count), value_type
        arrays = [self.array(depth + 1) for _ in range(count)]
        inner = tuple(inner_type for _, inner_type in arrays)
        return [values for values, _ in arrays], value_type._replace(inner=inner)

    def tensor(self, path: Path) -> Stored:
        name = self.string()
        axes = self.unsigned(4)
        require(axes <= 8, f"the tensor {name[:80]!r} has {axes} axes; the header is corrupt")
        shape = tuple(reversed([self.unsigned(8) for _ in range(axes)]))
        code = self.unsigned(4)
        offset = self.unsigned(8)
        if code not in KINDS:  # `inspect` can still list the tensor. Reading it is refused.
            return Stored(name, path, offset, 0, f"unknown block type {code}", shape)
        values, size = block_size(KINDS[code])
        require(math.prod(shape[-1:]) % values == 0, f"the rows of {name[:80]} are not whole {KINDS[code]} blocks")
        return Stored(name, path, offset, math.prod(shape) // values * size, KINDS[code], shape)
