"""Products with tiles of codes, in float32 throughout.

The inner loops are written as LLVM vectors of 16 lanes, which become AVX-512, AVX2 or NEON. Left to itself,
numba vectorises them several times slower. numba's cache watches only this file: touch it after changing
`tiles.py` or `pointers.py`.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic

from .pointers import I64, floats, integers
from .tiles import LANES, LAYOUTS, RUN, Layout

# A kernel takes: the matrix's descriptor (three addresses, rows, columns), x, y, the batch, and a range of rows.
KERNEL = types.int32(*[types.int64] * 6)
# Rows of x that share one unpacking of the codes. Their sums must fit the registers.
WIDE = 8 if binding.get_host_cpu_features().get("avx512f") else 4
FLOAT, INT, HALF, BYTE = ir.FloatType(), ir.IntType(32), ir.HalfType(), ir.IntType(8)
FLOATS = ir.VectorType(FLOAT, LANES)


def shift_of(index: int, bits: int) -> int:
    """A code is masked where it lies in its word, which saves a shift; x is scaled down by as much. Not at the top."""
    shift = index * bits % 32
    return shift if shift + bits < 32 else 0


class TileReader:
    """Emits the instructions that read one tile."""

    def __init__(self, builder: Any, layout: Layout, descriptor: Any, tile: Any) -> None:
        self.builder, self.layout = builder, layout
        *self.bases, _, self.columns = (self.scalar(descriptor, I64, I64(field)) for field in range(5))
        self.runs = builder.udiv(self.columns, I64(RUN))
        self.first_run = builder.mul(tile, self.runs)

    def at(self, address: Any, element: Any, index: Any) -> Any:
        return self.builder.gep(self.builder.inttoptr(address, element.as_pointer()), [index])

    def scalar(self, address: Any, element: Any, index: Any) -> Any:
        return self.builder.load(self.at(address, element, index))

    def vector(self, field: int, element: Any, index: Any) -> Any:
        return self.builder.load(self.at(self.bases[field], ir.VectorType(element, LANES), index), align=1)

    def index(self, base: Any, times: int, plus: int = 0) -> Any:
        return self.builder.add(self.builder.mul(base, I64(times)), I64(plus))

    def splat(self, value: Any) -> Any:
        one = self.builder.insert_element(FLOATS(None), value, INT(0))
        return self.builder.shuffle_vector(one, one, ir.VectorType(INT, LANES)(None))

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.builder.fadd(self.builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    def codes(self, run: Any) -> Iterator[Any]:
        """Each of the run's codes as floats, times 2 ** shift_of."""
        builder, bits, every = self.builder, self.layout.bits, ir.VectorType(INT, LANES)
        words = [self.vector(0, INT, self.index(builder.add(self.first_run, run), bits, word)) for word in range(bits)]
        for index in range(RUN):
            word, shift = divmod(index * bits, 32)
            kept = shift_of(index, bits)
            field = builder.lshr(words[word], every(shift - kept))
            if shift + bits > 32:
                field = builder.or_(field, builder.shl(words[word + 1], every(32 - shift)))
            yield builder.sitofp(builder.and_(field, every((2**bits - 1) << kept)), FLOATS)

    def scale_and_minimum(self, run: Any, part: int) -> list[Any]:
        """Of the run's group `part`. The minimum is there only if the format has one."""
        builder, (_, _, group, block, has_minimum) = self.builder, self.layout
        run, fields, found = builder.add(self.first_run, run), 1 + has_minimum, []
        for field in range(fields):
            value = builder.fpext(
                self.vector(1, HALF, self.index(builder.udiv(run, I64(block // RUN)), fields, field)), FLOATS
            )
            if block > group:
                small = self.vector(2, BYTE, self.index(run, RUN // group * fields, part * fields + field))
                value = builder.fmul(value, builder.sitofp(small, FLOATS))
            found.append(value)
        return found


def emit_product(reader: TileReader, width: int, x: Any, sums: Any, out: Any) -> None:
    """out [width, LANES] from scaled x [columns, width] and its sums [groups, width]."""
    builder, (_, offset, group, _, _) = reader.builder, reader.layout
    totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(width)]
    chains = 4 if width == 1 else 1  # independent sums, to cover the latency of a multiply-add
    with cgutils.for_range(builder, reader.runs) as loop:
        codes = reader.codes(loop.index)
        for part in range(RUN // group):
            x_sums = [
                reader.scalar(sums, FLOAT, reader.index(loop.index, RUN // group * width, part * width + row))
                for row in range(width)
            ]
            partial: list[list[Any]] = [[None] * chains for _ in range(width)]
            for row in range(width if offset else 0):
                partial[row][0] = reader.splat(builder.fmul(x_sums[row], FLOAT(-offset)))
            for column in range(part * group, (part + 1) * group):
                code = next(codes)
                for row, held in enumerate(partial):
                    value = reader.splat(
                        reader.scalar(x, FLOAT, reader.index(loop.index, RUN * width, column * width + row))
                    )
                    before = held[column % chains]
                    held[column % chains] = (
                        reader.multiply_add(code, value, before) if before else builder.fmul(code, value)
                    )
            scale, *minimum = reader.scale_and_minimum(loop.index, part)
            for total, held, x_sum in zip(totals, partial, x_sums, strict=True):
                while len(held) > 1:
                    held = [*held[2:], builder.fadd(*held[:2])]
                updated = reader.multiply_add(scale, held[0], builder.load(total))
                builder.store(
                    reader.multiply_add(builder.fneg(*minimum), reader.splat(x_sum), updated) if minimum else updated,
                    total,
                )
    for row, total in enumerate(totals):
        builder.store(builder.load(total), reader.at(out, FLOATS, I64(row)), align=4)


def emit_values(reader: TileReader, out: Any, stride: Any) -> None:
    """The tile's weights as [columns, LANES], `stride` floats from one column to the next. Bit for bit the format's."""
    builder, (bits, offset, group, _, _) = reader.builder, reader.layout
    with cgutils.for_range(builder, reader.runs) as loop:
        for column, code in enumerate(reader.codes(loop.index)):
            if column % group == 0:
                scale, *minimum = reader.scale_and_minimum(loop.index, column // group)
            value = builder.fmul(
                scale, reader.multiply_add(code, FLOATS(2.0 ** -shift_of(column, bits)), FLOATS(-float(offset)))
            )
            target = reader.at(out, FLOAT, builder.mul(reader.index(loop.index, RUN, column), stride))
            builder.store(
                builder.fsub(value, *minimum) if minimum else value,
                builder.bitcast(target, FLOATS.as_pointer()),
                align=4,
            )


@intrinsic(prefer_literal=True)
def on_tile(context: Any, kind: Any, width: Any, descriptor: Any, tile: Any, a: Any, b: Any, c: Any) -> Any:
    """A product for `width` rows of x; or, for a width of 0, the values."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        reader = TileReader(builder, LAYOUTS[kind.literal_value], *arguments[2:4])
        if width.literal_value:
            emit_product(reader, width.literal_value, *arguments[4:])
        else:
            emit_values(reader, *arguments[4:6])

    return types.void(kind, width, *[types.int64] * 5), emit


@cache
def product_kernel(kind: str, width: int) -> Any:
    """y [batch, rows] = x [batch, columns] · Wᵀ, for the rows from `first`, which starts a tile, to `last`."""
    bits, _, group, _, _ = LAYOUTS[kind]
    scaling = np.array([2.0 ** -shift_of(index, bits) for index in range(RUN)], np.float32)

    def product(descriptor: int, x_address: int, y_address: int, batch: int, first: int, last: int) -> int:
        rows, columns, x, y = integers(descriptor)[3], integers(descriptor)[4], floats(x_address), floats(y_address)
        scratch = np.zeros((columns + columns // group + LANES) * width, np.float32)
        sums, out = columns * width, (columns + columns // group) * width
        for start in range(0, batch, width):
            count = min(width, batch - start)
            for row in range(count):
                for part in range(columns // group):
                    total = np.float32(0)
                    for column in range(part * group, (part + 1) * group):
                        value = x[(start + row) * columns + column]
                        total += value
                        scratch[np.uint64(column * width + row)] = value * scaling[column & (RUN - 1)]
                    scratch[sums + part * width + row] = total
            for top in range(first, last, LANES):
                base = np.int64(scratch.ctypes.data)
                on_tile(kind, width, descriptor, top // LANES, base, base + 4 * sums, base + 4 * out)
                for row in range(count):
                    for lane in range(min(LANES, last - top)):
                        y[(start + row) * rows + top + lane] = scratch[out + row * LANES + lane]
        return 0

    return cfunc(KERNEL, cache=True, error_model="numpy")(product)


@cache
def values_kernel(kind: str) -> Any:
    """out [columns, stride] = Wᵀ, for the rows from `first` to `last`. Column 0 of `out` is the row `origin`."""

    def values(descriptor: int, origin: int, out: int, stride: int, first: int, last: int) -> int:
        for top in range(origin + first, origin + last, LANES):
            on_tile(kind, 0, descriptor, top // LANES, out + 4 * (top - origin), stride, 0)
        return 0

    return cfunc(KERNEL, cache=True, error_model="numpy")(values)
