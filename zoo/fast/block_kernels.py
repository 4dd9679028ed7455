"""Products with tiles of codes, in float32 throughout.

The inner loops are written as LLVM vectors of 16 lanes, which become AVX-512, AVX2 or NEON. Left to itself,
numba vectorises them several times slower. numba's cache watches only this file: touch it after changing
`tiles.py` or `pointers.py`.
"""

from collections.abc import Iterator, Sequence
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
STREAMS = 4  # tiles that one row of x meets at once; memory is read faster in several places than in one
AHEAD = 32  # vectors that a lone stream is prefetched by
FLOAT, INT, HALF, BYTE = ir.FloatType(), ir.IntType(32), ir.HalfType(), ir.IntType(8)
FLOATS = ir.VectorType(FLOAT, LANES)


def shift_of(index: int, bits: int) -> int:
    """A code is masked where it lies in its word, which saves a shift; x is scaled down by as much. Not at the top."""
    shift = index * bits % 32
    return shift if shift + bits < 32 else 0


class TileReader:
    """Emits the instructions that read one tile."""

    def __init__(self, builder: Any, layout: Layout, descriptor: Any, tile: Any, alone: bool) -> None:
        self.builder, self.layout, self.alone = builder, layout, alone
        *self.bases, _, self.columns = (self.scalar(descriptor, I64, I64(field)) for field in range(5))
        self.runs = builder.udiv(self.columns, I64(RUN))
        self.first_run = builder.mul(tile, self.runs)

    def at(self, address: Any, element: Any, index: Any) -> Any:
        return self.builder.gep(self.builder.inttoptr(address, element.as_pointer()), [index])

    def scalar(self, address: Any, element: Any, index: Any) -> Any:
        return self.builder.load(self.at(address, element, index))

    def vector(self, field: int, element: Any, index: Any) -> Any:
        if self.alone:
            self.prefetch(field, element, index)
        return self.builder.load(self.at(self.bases[field], ir.VectorType(element, LANES), index), align=1)

    def prefetch(self, field: int, element: Any, index: Any) -> None:
        address = self.at(self.bases[field], ir.VectorType(element, LANES), self.builder.add(index, I64(AHEAD)))
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        self.builder.call(function, [self.builder.bitcast(address, cgutils.voidptr_t), INT(0), INT(3), INT(1)])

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


def emit_product(readers: Sequence[TileReader], width: int, x: Any, sums: Any, out: Any) -> None:
    """out [tiles, width, LANES] from scaled x [columns, width] and its sums [groups, width]."""
    first = readers[0]
    builder, (_, offset, group, _, _), parts = first.builder, first.layout, RUN // first.layout.group
    totals = {(tile, row): cgutils.alloca_once_value(builder, FLOATS(None)) for tile in readers for row in range(width)}
    with cgutils.for_range(builder, first.runs) as loop:

        def of_x(address: Any, per_run: int, place: int) -> list[Any]:
            indices = (first.index(loop.index, per_run * width, place * width + row) for row in range(width))
            return [first.splat(first.scalar(address, FLOAT, index)) for index in indices]

        streams = {tile: tile.codes(loop.index) for tile in readers}
        for part in range(parts):
            x_sums = of_x(sums, parts, part)
            partial = {(tile, row): builder.fmul(x_sums[row], FLOATS(-float(offset))) for tile, row in totals}
            for column in range(part * group, (part + 1) * group):
                values, codes = of_x(x, RUN, column), {tile: next(stream) for tile, stream in streams.items()}
                for tile, row in totals:
                    partial[tile, row] = first.multiply_add(codes[tile], values[row], partial[tile, row])
            factors = {tile: tile.scale_and_minimum(loop.index, part) for tile in readers}
            for (tile, row), total in totals.items():
                scale, *minimum = factors[tile]
                updated = first.multiply_add(scale, partial[tile, row], builder.load(total))
                builder.store(
                    first.multiply_add(builder.fneg(*minimum), x_sums[row], updated) if minimum else updated, total
                )
    for index, total in enumerate(totals.values()):
        builder.store(builder.load(total), first.at(out, FLOATS, I64(index)), align=4)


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
def on_tiles(context: Any, kind: Any, width: Any, descriptor: Any, tiles: Any, a: Any, b: Any, c: Any) -> Any:
    """A product for `width` rows of x; or, for a width of 0, the values. Only a width of 1 takes all of `tiles`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        numbers = cgutils.unpack_tuple(builder, arguments[3])[: STREAMS if width.literal_value == 1 else 1]
        readers = [
            TileReader(builder, LAYOUTS[kind.literal_value], arguments[2], tile, len(numbers) == 1) for tile in numbers
        ]
        if width.literal_value:
            emit_product(readers, width.literal_value, *arguments[4:])
        else:
            emit_values(readers[0], *arguments[4:6])

    return types.void(kind, width, types.int64, tiles, *[types.int64] * 3), emit


@cache
def product_kernel(kind: str, width: int) -> Any:
    """y [batch, rows] = x [batch, columns] · Wᵀ, for the rows from `first`, which starts a tile, to `last`."""
    bits, _, group, _, _ = LAYOUTS[kind]
    streams = STREAMS if width == 1 else 1
    scaling = np.array([2.0 ** -shift_of(index, bits) for index in range(RUN)], np.float32)

    def product(descriptor: int, x_address: int, y_address: int, batch: int, first: int, last: int) -> int:
        rows, columns, x, y = integers(descriptor)[3], integers(descriptor)[4], floats(x_address), floats(y_address)
        scratch = np.zeros((columns + columns // group + streams * LANES) * width, np.float32)
        sums, out = columns * width, (columns + columns // group) * width
        base, end = np.int64(scratch.ctypes.data), (last - 1) // LANES
        spacing = (end - first // LANES) // streams + 1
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
            for tile in range(first // LANES, first // LANES + spacing):
                tiles = (tile, min(tile + spacing, end), min(tile + 2 * spacing, end), min(tile + 3 * spacing, end))
                on_tiles(kind, width, descriptor, tiles, base, base + 4 * sums, base + 4 * out)
                for result in range(streams * count):
                    top, row = tiles[result // count] * LANES, start + result % count
                    for lane in range(min(LANES, last - top)):
                        y[row * rows + top + lane] = scratch[out + result * LANES + lane]
        return 0

    return cfunc(KERNEL, cache=True, error_model="numpy")(product)


@cache
def values_kernel(kind: str) -> Any:
    """out [columns, stride] = Wᵀ, for the rows from `first` to `last`. Column 0 of `out` is the row `origin`."""

    def values(descriptor: int, origin: int, out: int, stride: int, first: int, last: int) -> int:
        for top in range(origin + first, origin + last, LANES):
            on_tiles(kind, 0, descriptor, (top // LANES,), out + 4 * (top - origin), stride, 0)
        return 0

    return cfunc(KERNEL, cache=True, error_model="numpy")(values)
