"""A tensor that is in a file, and is read only when asked for."""

import hashlib
import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from refzoo.ops.blocks import PLAIN_TYPES, can_dequantize, dequantize
from refzoo.ops.errors import RefzooError, blame, require

CHANGED = "the file was replaced or changed after it was opened; load it again once nothing writes to it"
VALUES_AT_ONCE = 2**20  # This many fit the CPU's cache while they are dequantised.
# A file's inode, size and times. A rename over the file changes the inode, and a write in place changes the times.
Version = tuple[int, int, int, int]


def version_of(file: BinaryIO) -> Version | None:
    """The version of an open file. A stream from the hub or from memory has none."""
    try:
        status = os.fstat(file.fileno())
    except io.UnsupportedOperation:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def version_at(path: Path) -> Version | None:
    """The version of the file that now has this name, if there is one."""
    try:
        with path.open("rb") as file:  # A network file system refreshes what it knows of a file when it is opened.
            return version_of(file)
    except OSError:
        return None


@dataclass(frozen=True)
class Stored:
    name: str
    path: Path
    offset: int
    nbytes: int
    kind: str  # "F32", "Q4_K", ...
    shape: tuple[int, ...]
    row_order: Tensor | None = field(default=None, compare=False)  # our row i is the file's row_order[i]
    column_order: Tensor | None = field(default=None, compare=False)  # likewise
    convert: Callable[[Tensor], Tensor] | None = field(default=None, compare=False)  # the file's values to ours
    held: bytes | None = field(default=None, compare=False)  # its bytes, where they were read with the header
    version: Version | None = None  # of the file, when its header was read

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.kind not in PLAIN_TYPES or PLAIN_TYPES[self.kind].is_floating_point

    @property
    def _rows(self) -> int:
        return math.prod(self.shape[:-1])

    def raw(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Bytes [rows, n] of the file's rows from `start` to `stop`, in memory of their own."""
        row_bytes = self.nbytes // self._rows
        stop = self._rows if stop is None else min(stop, self._rows)
        if self.held:
            return torch.frombuffer(bytearray(self.held), dtype=torch.uint8).view(self._rows, -1)[start:stop]
        # A memory map would show a later write to the file, and crash the interpreter if the file were cut.
        rows = torch.empty(stop - start, row_bytes, dtype=torch.uint8, device="cpu")
        with blame(self.path), self.path.open("rb") as file:
            file.seek(self.offset + start * row_bytes)
            count = file.readinto(rows.numpy().data)
            require(count == rows.numel() and self.version in (None, version_of(file)), CHANGED)
        return rows

    def part(self, start: int, shape: tuple[int, ...]) -> "Stored":
        """The values from the `start`-th on, as a tensor of `shape`. They must be whole blocks."""
        offset = self.offset + start * self.nbytes // self.numel
        return replace(self, offset=offset, nbytes=math.prod(shape) * self.nbytes // self.numel, shape=shape)

    def pieces(self) -> Iterator[tuple[int, int]]:
        """The start and stop of each run of rows that is read at once."""
        if self.numel:
            step = max(1, VALUES_AT_ONCE * self._rows // self.numel)
            for start in range(0, self._rows, step):
                yield start, start + step

    def read(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Tensor:
        """The values, in memory of their own. Integers keep their type."""
        require_readable([self])
        if self.convert:
            return self.convert(replace(self, convert=None).read(torch.float32, device)).to(dtype)
        values = torch.empty(self.shape, dtype=dtype if self.is_float else PLAIN_TYPES[self.kind], device=device)
        for start, stop in self.pieces():
            values.view(self._rows, -1)[start:stop] = dequantize(self.raw(start, stop).to(device), self.kind)
        if self.column_order is not None:
            values = values[:, self.column_order.to(device)]
        return values if self.row_order is None else values[self.row_order.to(device)]

    def same_values(self, other: "Stored") -> bool:
        if self.shape != other.shape:
            return False
        if self.kind == other.kind:
            return all(torch.equal(self.raw(start, stop), other.raw(start, stop)) for start, stop in self.pieces())
        return torch.equal(self.read(), other.read())


@dataclass(frozen=True, kw_only=True)
class ChosenRows(Stored):
    """Some rows of a stored matrix, as a matrix of their own."""

    whole: Stored
    rows: tuple[int, ...]

    @classmethod
    def of(cls, whole: Stored, rows: tuple[int, ...]) -> "ChosenRows":
        count = whole.shape[0] if len(whole.shape) == 2 else 0
        for row in rows:
            require(0 <= row < count, f"{whole.name} is {list(whole.shape)}, and so has no row {row}")
        chosen = cls(**vars(whole), whole=whole, rows=rows)
        return replace(chosen, shape=(len(rows), whole.shape[1]), nbytes=whole.nbytes // count * len(rows))

    def raw(self, start: int = 0, stop: int | None = None) -> Tensor:
        return torch.cat([self.whole.raw(row, row + 1) for row in self.rows[start:stop]])


def require_readable(tensors: Iterable[Stored]) -> None:
    """Refuses the tensors whose types refzoo cannot read, and names every one of them."""
    unreadable = [tensor for tensor in tensors if not can_dequantize(tensor.kind)]
    if unreadable:
        names = dict.fromkeys(f"{tensor.name} ({tensor.kind})" for tensor in unreadable)  # Tied weights share a name.
        cause = f"{unreadable[0].path}: refzoo cannot read the type of {', '.join(names)}"
        raise RefzooError(f"{cause}; use another file of the model, such as Q8_0 or BF16")


def file_digests(tensors: Iterable[Stored]) -> dict[Path, str | None]:
    """The SHA-256 of each file, in the order of their paths. It is None where the file that was loaded is gone."""
    versions = {tensor.path: tensor.version for tensor in tensors}
    digests: dict[Path, str | None] = dict.fromkeys(sorted(versions))
    for path in filter(os.path.isfile, digests):
        with blame(path), path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            digests[path] = digest if version_of(file) == versions[path] else None
    return digests


def check_extents(tensors: Iterable[Stored], size: int) -> None:
    """Tensors must lie inside the file and apart, so that a small file cannot ask for much memory."""
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        span = math.prod(length for length in tensor.shape if length)
        require(span < 2**48, f"{tensor.name} has an absurd shape; the header is corrupt")
        require(tensor.offset >= end, f"{tensor.name} overlaps another tensor; the header is corrupt")
        end = tensor.offset + tensor.nbytes
    cause = f"the file is cut short: its tensors need {end:,} bytes and it has {size:,}"
    require(end <= size, f"{cause}; download it again")


def merge(files: Iterable[dict[str, Stored]]) -> dict[str, Stored]:
    merged: dict[str, Stored] = {}
    for tensors in files:
        for name, tensor in tensors.items():
            first = merged.setdefault(name, tensor)
            require(first is tensor, f"{tensor.path}: {name} is also in {first.path.name}")
    return merged
