"""A weight matrix that stays packed, and gives its products, or its values a piece at a time.

The CPU kernels are imported on first use, because they need numba, which is an optional extra.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.lora import LowRank
from refzoo.ops.blocks import dequantize
from refzoo.ops.norms import at_least_float32

from .cpu.tiles import LANES, Tiles, empty_tiles

VALUES_IN_A_PRODUCT = 2**21  # This many weights are dequantised at once for PyTorch's product.
VALUES_IN_A_READING = 2**21  # With fewer, most of a load is opening the file; with more, its peak of memory rises.
LARGEST_TO_TIME = 512  # A larger batch goes the way that this one does.


class Descriptor(NamedTuple):
    """What a kernel is told of a matrix. A plain matrix has only the first of the three tensors."""

    values: Tensor
    halves: Tensor | None
    smalls: Tensor | None
    rows: int
    columns: int


class Matrix:
    """The file's own bytes, on any device. Weights are never changed, so copies of a model share them."""

    values_in_a_piece = VALUES_IN_A_PRODUCT

    def __init__(self, stored: Stored, device: torch.device, parts: tuple[Tensor, ...] | None = None) -> None:
        """`parts` is the memory from `allocate`, if the caller has taken it beforehand."""
        self.kind = stored.kind
        self.rows = stored.shape[0]
        self.columns = stored.numel // self.rows
        # The parts keep the file's order of columns. Our column j is their column `column_order[j]`.
        self.column_order = None if stored.column_order is None else stored.column_order.to(device)
        self.parts = parts or self.allocate(stored, device)
        self.device = self.parts[0].device  # Unlike "cuda", this has a number.
        flat = replace(stored, shape=(self.rows, self.columns))
        reordered = None if stored.row_order is None else flat.raw()[stored.row_order]
        step = self.piece_rows(VALUES_IN_A_READING)
        for start in range(0, self.rows, step):
            self.store(start, flat.raw(start, start + step) if reordered is None else reordered[start : start + step])

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @staticmethod
    def allocate(stored: Stored, device: torch.device) -> tuple[Tensor, ...]:
        rows = stored.shape[0]
        return (torch.empty(rows, stored.nbytes // rows, dtype=torch.uint8, device=device),)

    def store(self, start: int, data: Tensor) -> None:
        self.parts[0][start : start + len(data)] = data

    def piece_rows(self, values: int) -> int:
        return max(1, values // self.columns // LANES) * LANES

    @property
    def descriptor(self) -> Descriptor | None:
        """None where there is no kernel for this matrix."""
        has_kernel = self.device.type == "cpu" and self.kind in ("F16", "BF16")
        return Descriptor(self.parts[0], None, None, self.rows, self.columns) if has_kernel else None

    @property
    def has_kernel(self) -> bool:
        return self.descriptor is not None

    @property
    def fits_a_graph(self) -> bool:
        """Whether a CUDA graph can hold its products."""
        return False

    def unpacked(self, blocks: Tensor) -> Tensor:
        return dequantize(blocks, self.kind).float()

    def values(self, start: int, stop: int) -> Tensor:
        """Float32 [stop − start, columns]. `start` is a multiple of LANES."""
        return self.unpacked(self.parts[0][start:stop])

    def look_up(self, ids: Tensor) -> Tensor:
        return self.unpacked(self.parts[0].index_select(0, ids))

    def pieces(self, values: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        for rows, piece in self._stored_pieces(self.rows, values):
            yield rows, piece if self.column_order is None else piece[:, self.column_order]

    def _stored_pieces(self, rows: int, values: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        step = self.piece_rows(values or self.values_in_a_piece)
        for start in range(0, rows, step):
            yield slice(start, start + step), self.values(start, min(start + step, rows))

    def multiply(self, x: Tensor) -> Tensor:
        """x [n, columns] · Wᵀ. It is summed in float32 or better, and has the dtype of x."""
        if self.column_order is not None:
            x = torch.empty_like(x).index_copy_(1, self.column_order, x)
        return self._product(x)

    def _product(self, x: Tensor) -> Tensor:
        """The columns of x are in the file's order."""
        wide = x.to(at_least_float32(x.dtype))
        if self.descriptor and wide.dtype == torch.float32 and self._kernel_is_faster(len(x)):
            return self._kernel_product(wide, self.rows).to(x.dtype)
        return self._torch_product(wide, self.rows).to(x.dtype)

    def _kernel_product(self, x: Tensor, rows: int) -> Tensor:
        """With the matrix's first `rows` rows."""
        from .cpu.program import Program
        from .cpu.races import fastest_streams

        assert self.descriptor
        y = x.new_empty(len(x), rows)
        program = Program()
        streams = fastest_streams(self.kind, len(x), rows * self.columns)
        program.product(self.kind, self.descriptor._replace(rows=rows), x.contiguous(), y, streams=streams)
        program.run()
        return y

    def _torch_product(self, x: Tensor, rows: int) -> Tensor:
        y = x.new_empty(len(x), rows)
        for part, piece in self._stored_pieces(rows):
            torch.mm(x, piece.to(x.dtype).T, out=y[:, part])
        return y

    def _kernel_is_faster(self, batch: int) -> bool:
        """Timed on this machine, on one piece of such a matrix and a batch of about this size."""
        from .cpu.races import FEWEST_TO_TIME, first_wins

        if self.rows * self.columns < FEWEST_TO_TIME:
            return True
        rows = min(self.rows, self.piece_rows(VALUES_IN_A_PRODUCT))
        timed_batch = min(2 ** (batch - 1).bit_length(), LARGEST_TO_TIME)

        def runners() -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
            x = torch.ones(timed_batch, self.columns, dtype=torch.float32, device="cpu")
            return partial(self._kernel_product, x, rows), partial(self._torch_product, x, rows)

        return first_wins(f"{self.kind} {rows}x{self.columns} batch {timed_batch}", runners)


class TiledMatrix(Matrix):
    """A common block format on the CPU, in the layout of `tiles.py`."""

    @staticmethod
    def allocate(stored: Stored, device: torch.device) -> Tiles:
        rows = stored.shape[0]
        return empty_tiles(stored.kind, rows, stored.numel // rows, device)

    def store(self, start: int, data: Tensor) -> None:
        from .cpu.tiling import fill_tiles

        fill_tiles(Tiles(*self.parts), start, data, self.kind)

    @property
    def descriptor(self) -> Descriptor:
        words, halves, smalls = self.parts
        return Descriptor(words, halves, smalls, self.rows, self.columns)

    def values(self, start: int, stop: int) -> Tensor:
        from .cpu.block_kernels import unpacking_kernel
        from .cpu.instructions import unpack
        from .cpu.program import Program

        count = stop - start
        tiles = math.ceil(count / LANES)
        lines = tiles | 1  # With an odd number of cache lines between them, columns do not evict each other.
        out = torch.empty(self.columns, lines * LANES, dtype=torch.float32)
        program = Program()
        kernel = unpacking_kernel(self.kind)
        program.add(unpack, kernel.address, self.descriptor, start // LANES, tiles, self.columns, out, lines)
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


class AdaptedMatrix(Matrix):
    """`base` plus an adapter's up · down. Merging the two would mean rounding the sum to blocks again."""

    def __init__(self, base: Matrix, update: LowRank) -> None:
        self.base = base
        self.kind = f"{base.kind} with an adapter"
        self.device = base.device
        self.rows = base.rows
        self.columns = base.columns
        self.up = update.up.read(base.device) * update.scale
        self.down = update.down.read(base.device)

    @property
    def descriptor(self) -> None:
        return None

    @property
    def fits_a_graph(self) -> bool:
        return self.base.fits_a_graph

    def look_up(self, ids: Tensor) -> Tensor:
        return self.base.look_up(ids) + self.up[ids] @ self.down

    def pieces(self, values: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        for rows, piece in self.base.pieces(values):
            yield rows, piece + self.up[rows] @ self.down

    def multiply(self, x: Tensor) -> Tensor:
        wide = x.to(at_least_float32(x.dtype))
        update = wide @ self.down.T.to(wide.dtype) @ self.up.T.to(wide.dtype)
        return (self.base.multiply(wide) + update).to(x.dtype)
