"""A weight matrix that stays packed, and gives its products, or its values a piece at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from refzoo.loaders.containers.stored import VALUES_AT_ONCE, Stored
from refzoo.ops.blocks import dequantize

from .cpu.tiles import LANES, LAYOUTS, Tiles, empty_tiles, fill_tiles

VALUES_IN_A_PRODUCT = 2**21  # So many are dequantised at once for PyTorch's product.


class Descriptor(NamedTuple):
    """What a kernel is told of a matrix. A plain matrix has only the first of the three tensors."""

    values: Tensor
    halves: Tensor | None
    smalls: Tensor | None
    rows: int
    columns: int


class Matrix:
    """The file's own bytes, on any device. Weights are never changed, so copies of a model share them."""

    def __init__(self, stored: Stored, device: torch.device, parts: tuple[Tensor, ...] | None = None) -> None:
        """`parts` is the memory from `allocate`, if the caller has taken it beforehand."""
        self.kind = stored.kind
        self.device = device
        self.rows = stored.shape[0]
        self.columns = stored.numel // self.rows
        # The parts keep the file's order of columns. Our column j is their column `column_order[j]`.
        self.column_order = None if stored.column_order is None else stored.column_order.to(device)
        self.parts = parts or self.allocate(stored, device)
        flat = replace(stored, shape=(self.rows, self.columns))
        reordered = None if stored.row_order is None else flat.raw()[stored.row_order]
        step = self.piece_rows(VALUES_AT_ONCE)
        for start in range(0, self.rows, step):
            self.store(start, flat.raw(start, start + step) if reordered is None else reordered[start : start + step])

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @staticmethod
    def allocate(stored: Stored, device: torch.device) -> tuple[Tensor, ...]:
        rows = stored.shape[0]
        return (torch.empty(rows, stored.nbytes // rows, dtype=torch.uint8, device=device),)

    @classmethod
    def nbytes(cls, stored: Stored) -> int:
        return sum(part.nbytes for part in cls.allocate(stored, torch.device("meta")))

    def store(self, start: int, data: Tensor) -> None:
        self.parts[0][start : start + len(data)] = data

    def piece_rows(self, values: int) -> int:
        return max(1, values // self.columns // LANES) * LANES

    @property
    def descriptor(self) -> Descriptor | None:
        """None where there is no kernel for this matrix."""
        has_kernel = self.device.type == "cpu" and self.kind in ("F16", "BF16")
        return Descriptor(self.parts[0], None, None, self.rows, self.columns) if has_kernel else None

    def kernel_is_faster(self, batch: int) -> bool:
        """Whether the kernel beats dequantising a piece at a time for PyTorch's product."""
        return batch <= 24

    def values(self, start: int, stop: int) -> Tensor:
        """Float32 [stop − start, columns]. `start` is a multiple of LANES."""
        return dequantize(self.parts[0][start:stop], self.kind).float()

    def look_up(self, ids: Tensor) -> Tensor:
        return dequantize(self.parts[0].index_select(0, ids), self.kind).float()

    def pieces(self, values: int = VALUES_IN_A_PRODUCT) -> Iterator[tuple[slice, Tensor]]:
        for rows, piece in self._stored_pieces(values):
            yield rows, piece if self.column_order is None else piece[:, self.column_order]

    def _stored_pieces(self, values: int = VALUES_IN_A_PRODUCT) -> Iterator[tuple[slice, Tensor]]:
        step = self.piece_rows(values)
        for start in range(0, self.rows, step):
            yield slice(start, start + step), self.values(start, min(start + step, self.rows))

    def multiply(self, x: Tensor) -> Tensor:
        """x [n, columns] · Wᵀ, in float32 or float64."""
        if self.column_order is not None:
            x = torch.empty_like(x).index_copy_(1, self.column_order, x)
        y = x.new_empty(len(x), self.rows)
        descriptor = self.descriptor
        if descriptor and x.dtype == torch.float32 and self.kernel_is_faster(len(x)):
            from .cpu.program import Program

            program = Program()
            program.product(self.kind, descriptor, x.contiguous(), y)
            program.run()
        else:
            for rows, piece in self._stored_pieces():
                torch.mm(x, piece.to(x.dtype).T, out=y[:, rows])
        return y


class TiledMatrix(Matrix):
    """A common block format on the CPU, in the layout of `tiles.py`."""

    @staticmethod
    def allocate(stored: Stored, device: torch.device) -> Tiles:
        rows = stored.shape[0]
        return empty_tiles(stored.kind, rows, stored.numel // rows, device)

    def store(self, start: int, data: Tensor) -> None:
        fill_tiles(Tiles(*self.parts), start, data, self.kind)

    @property
    def descriptor(self) -> Descriptor:
        words, halves, smalls = self.parts
        return Descriptor(words, halves, smalls, self.rows, self.columns)

    def kernel_is_faster(self, batch: int) -> bool:
        from .cpu.block_kernels import WIDE

        # With AVX-512's registers the kernel runs near the processor's peak, on any batch.
        return batch <= 64 or WIDE == 8

    def values(self, start: int, stop: int) -> Tensor:
        from .cpu.block_kernels import values_kernel
        from .cpu.program import Op, Program

        count = stop - start
        # With an odd number of cache lines between them, columns do not evict each other.
        lines = math.ceil(count / LANES) | 1
        out = torch.empty(self.columns, lines * LANES, dtype=torch.float32)
        program = Program()
        program.add(
            Op.KERNEL, values_kernel(self.kind).address, self.descriptor, start, out, lines * LANES, count, 0, 0
        )
        program.run()
        return out[:, :count].T

    def look_up(self, ids: Tensor) -> Tensor:
        unique, places = ids.unique(return_inverse=True)
        rows = torch.empty(len(unique), self.columns, dtype=torch.float32)
        for row, token in zip(rows, unique.tolist(), strict=True):
            if not 0 <= token < self.rows:
                raise IndexError(f"the id {token} is outside the embedding's {self.rows} rows")
            row.copy_(self.values(token - token % LANES, token + 1)[-1])
        return rows[places]


def matrix_class(stored: Stored, device: torch.device) -> type[Matrix]:
    return TiledMatrix if device.type == "cpu" and stored.kind in LAYOUTS else Matrix
