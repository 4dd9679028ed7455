"""A tensor that lies in a file, and is read only when asked for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refzoo.ops.blocks import PLAIN_TYPES, can_dequantize, dequantize
from refzoo.ops.errors import blame, require

PIECE = 2**20  # values dequantised at once: few enough to stay in the processor's cache


@dataclass(frozen=True)
class Stored:
    name: str
    path: Path
    offset: int
    nbytes: int
    kind: str  # "F32", "Q4_K", ...
    shape: tuple[int, ...]
    row_order: Tensor | None = field(default=None, compare=False)  # our row i is the file's row_order[i]
    held: bytes | None = field(default=None, compare=False)  # its bytes, where they were read with the header

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.kind not in PLAIN_TYPES or PLAIN_TYPES[self.kind].is_floating_point

    def check_readable(self) -> None:
        cause = f"{self.path}: {self.name} has the type {self.kind}, which refzoo cannot read"
        require(can_dequantize(self.kind), f"{cause}; use another file of the model, such as Q8_0 or BF16")

    def raw(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Bytes [rows, n] of the file's rows from `start` to `stop`. They are mapped only while the tensor lives."""
        rows = math.prod(self.shape[:-1])
        row_bytes, count = self.nbytes // rows, min(stop or rows, rows) - start
        if self.held:
            return torch.frombuffer(bytearray(self.held), dtype=torch.uint8).view(rows, -1)[start:stop]
        with blame(self.path):
            require(self.offset + self.nbytes <= self.path.stat().st_size, "the file was cut while it was open")
            return torch.from_numpy(
                np.memmap(self.path, np.uint8, "c", self.offset + start * row_bytes, (count, row_bytes))
            )

    def read(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Tensor:
        """The values, in memory of their own. Integers keep their type."""
        self.check_readable()
        values = torch.empty(self.shape, dtype=dtype if self.is_float else PLAIN_TYPES[self.kind], device=device)
        if self.numel:
            rows = values.view(-1, self.shape[-1] if self.shape else 1)
            step = max(1, PIECE // rows.shape[1])
            for start in range(0, len(rows), step):
                rows[start : start + step] = dequantize(self.raw(start, start + step).to(device), self.kind)
        return values if self.row_order is None else values[self.row_order.to(device)]

    def same_values(self, other: "Stored") -> bool:
        if self.shape != other.shape:
            return False
        if self.kind == other.kind:
            return torch.equal(self.raw(), other.raw())
        return torch.equal(self.read(), other.read())


def check_extents(tensors: Iterable[Stored], size: int) -> None:
    """Tensors must lie inside the file and apart, so that a small file cannot ask for much memory."""
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        require(
            math.prod(filter(None, tensor.shape)) < 2**48, f"{tensor.name} has an absurd shape; the header is corrupt"
        )
        require(tensor.offset >= end, f"{tensor.name} overlaps another tensor; the header is corrupt")
        end = tensor.offset + tensor.nbytes
    require(
        end <= size, f"the file is cut short: its tensors need {end:,} bytes and it has {size:,}; download it again"
    )


def merge(files: Iterable[dict[str, Stored]]) -> dict[str, Stored]:
    merged: dict[str, Stored] = {}
    for tensors in files:
        for name, tensor in tensors.items():
            first = merged.setdefault(name, tensor)
            require(first is tensor, f"{tensor.path}: {name} is also in {first.path.name}")
    return merged
