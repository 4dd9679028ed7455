"""A weight matrix that stays packed, and gives its products, or its values a piece at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from refzoo.loaders.stored import Stored
from refzoo.ops.blocks import dequantize

from .tiles import LANES, LAYOUTS, empty_tiles, fill_tiles

PIECE = 2**21  # values dequantised at once
LOAD_PIECE = 2**20


class Matrix:
    """The file's own bytes, on any device. Weights are never changed, so copies of a model share them."""

    def __init__(self, stored: Stored, device: torch.device) -> None:
        self.kind, self.device = stored.kind, device
        self.rows, self.columns = stored.shape[0], stored.numel // stored.shape[0]
        self.parts = self.allocate(stored, device)
        flat, step = replace(stored, shape=(self.rows, self.columns)), self.piece_rows(LOAD_PIECE)
        for start in range(0, self.rows, step):
            order = stored.row_order
            self.store(
                start, flat.raw(start, start + step) if order is None else flat.raw()[order[start : start + step]]
            )

    def __deepcopy__(self, memo: Any) -> "Matrix":
        return self

    @staticmethod
    def allocate(stored: Stored, device: Any) -> Any:
        return (torch.empty(stored.shape[0], stored.nbytes // stored.shape[0], dtype=torch.uint8, device=device),)

    def store(self, start: int, data: Tensor) -> None:
        self.parts[0][start : start + len(data)] = data

    def piece_rows(self, values: int = PIECE) -> int:
        return max(1, values // self.columns // LANES) * LANES

    @property
    def descriptor(self) -> list[Any] | None:
        """What a kernel needs to know, if there is one for this matrix."""
        has_kernel = self.device.type == "cpu" and self.kind in ("F16", "BF16")
        return [*self.parts, 0, 0, self.rows, self.columns] if has_kernel else None

    def kernel_is_faster(self, batch: int) -> bool:
        """Than dequantising a piece at a time for PyTorch's product."""
        return batch <= 24

    def values(self, start: int, stop: int) -> Tensor:
        """Float32 [stop − start, columns]. `start` is a multiple of LANES."""
        return dequantize(self.parts[0][start:stop], self.kind).float()

    def look_up(self, ids: Tensor) -> Tensor:
        return dequantize(self.parts[0].index_select(0, ids), self.kind).float()

    def pieces(self, values: int = PIECE) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, self.rows, step := self.piece_rows(values)):
            yield slice(start, start + step), self.values(start, min(start + step, self.rows))

    def multiply(self, x: Tensor) -> Tensor:
        """x [n, columns] · Wᵀ, in float32 or float64."""
        y = x.new_empty(len(x), self.rows)
        if x.dtype == torch.float32 and (descriptor := self.descriptor) and self.kernel_is_faster(len(x)):
            from .program import Program

            program = Program()
            program.product(self.kind, descriptor, x.contiguous(), y)
            program.run()
        else:
            for rows, piece in self.pieces():
                torch.mm(x, piece.to(x.dtype).T, out=y[:, rows])
        return y


class TiledMatrix(Matrix):
    """A common block format on the CPU, in the layout of `tiles.py`."""

    @staticmethod
    def allocate(stored: Stored, device: Any) -> Any:
        return empty_tiles(stored.kind, stored.shape[0], stored.numel // stored.shape[0], device)

    def store(self, start: int, data: Tensor) -> None:
        fill_tiles(self.parts, start, data, self.kind)

    @property
    def descriptor(self) -> list[Any]:
        return [*self.parts, self.rows, self.columns]

    def kernel_is_faster(self, batch: int) -> bool:
        from .block_kernels import WIDE

        return batch <= 64 or WIDE == 8  # with AVX-512's registers it runs near the processor's peak

    def values(self, start: int, stop: int) -> Tensor:
        from .block_kernels import values_kernel
        from .program import Op, Program

        stride = (
            -(-(stop - start) // LANES) * LANES | LANES
        )  # an odd number of cache lines, so that columns do not collide
        out, program = torch.empty(self.columns, stride, dtype=torch.float32), Program()
        program.add(
            Op.KERNEL, values_kernel(self.kind).address, self.descriptor, start, out, stride, stop - start, 0, 0
        )
        program.run()
        return out[:, : stop - start].T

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
