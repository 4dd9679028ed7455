"""Emits the inner loops over tiles, as LLVM vectors of 16 lanes, which become AVX-512, AVX2 or NEON.

Left to itself, numba vectorises these loops several times slower. Python's loops here run while the code is
emitted, so they are unrolled; only `cgutils.for_range` makes a loop in the result.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .halves import widen_float16
from .pointers import I64
from .tiles import LANES, RUN, WORD_BITS, Layout

AHEAD = 32  # A tile that is read alone is prefetched by this many vectors.
BYTE = ir.IntType(8)
SHORT = ir.IntType(16)
INT = ir.IntType(32)
FLOAT = ir.FloatType()
INTS = ir.VectorType(INT, LANES)
FLOATS = ir.VectorType(FLOAT, LANES)


def shift_of(place: int, bits: int) -> int:
    """How far above bit 0 the code at this place of a run is left.

    A code is masked where it lies in its word, which saves a shift, and x is scaled down by as much.
    The top code is shifted down all the same, since its highest bit would be read as a sign.
    """
    shift = place * bits % WORD_BITS
    return shift if shift + bits < WORD_BITS else 0


class TileReader:
    """Emits the instructions that read one tile. `alone` says that no other tile is read at the same time."""

    def __init__(self, builder: Any, layout: Layout, descriptor: Any, tile: Any, alone: bool) -> None:
        self.builder = builder
        self.layout = layout
        self.alone = alone
        fields = [self.scalar(descriptor, I64, I64(field)) for field in range(5)]
        self.words, self.halves, self.smalls, _rows, columns = fields
        self.runs = builder.udiv(columns, I64(RUN))
        self.first_run = builder.mul(tile, self.runs)

    def pointer(self, address: Any, element: Any, index: Any) -> Any:
        return self.builder.gep(self.builder.inttoptr(address, element.as_pointer()), [index])

    def scalar(self, address: Any, element: Any, index: Any) -> Any:
        return self.builder.load(self.pointer(address, element, index))

    def vector(self, address: Any, element: Any, index: Any) -> Any:
        vector_type = ir.VectorType(element, LANES)
        if self.alone:
            self.prefetch(self.pointer(address, vector_type, self.builder.add(index, I64(AHEAD))))
        return self.builder.load(self.pointer(address, vector_type, index), align=1)

    def prefetch(self, pointer: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        # The three flags ask for a read, into the nearest cache, of data and not of code.
        self.builder.call(function, [self.builder.bitcast(pointer, cgutils.voidptr_t), INT(0), INT(3), INT(1)])

    def index(self, base: Any, times: int, plus: int) -> Any:
        return self.builder.add(self.builder.mul(base, I64(times)), I64(plus))

    def splat(self, value: Any) -> Any:
        """A vector with `value` in every lane."""
        in_first_lane = self.builder.insert_element(FLOATS(None), value, INT(0))
        return self.builder.shuffle_vector(in_first_lane, in_first_lane, INTS(None))

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        product = self.builder.fmul(a, b, flags=["contract"])
        return self.builder.fadd(product, c, flags=["contract"])

    def codes(self, run: Any) -> Iterator[Any]:
        """Each of the run's codes as floats, times 2 ** shift_of."""
        builder = self.builder
        bits = self.layout.bits
        run_in_matrix = builder.add(self.first_run, run)
        words = [self.vector(self.words, INT, self.index(run_in_matrix, bits, word)) for word in range(bits)]
        for place in range(RUN):
            word, shift = divmod(place * bits, WORD_BITS)
            kept = shift_of(place, bits)
            code = builder.lshr(words[word], INTS(shift - kept))
            if shift + bits > WORD_BITS:
                code = builder.or_(code, builder.shl(words[word + 1], INTS(WORD_BITS - shift)))
            mask = INTS((2**bits - 1) << kept)
            yield builder.sitofp(builder.and_(code, mask), FLOATS)

    def scale_and_minimum(self, run: Any, group: int) -> tuple[Any, Any | None]:
        """The factors of one group of the run. The minimum is None if the format has none."""
        scale = self._factor(run, group, 0)
        minimum = self._factor(run, group, 1) if self.layout.has_minimum else None
        return scale, minimum

    def _factor(self, run: Any, group: int, which: int) -> Any:
        builder = self.builder
        layout = self.layout
        run_in_matrix = builder.add(self.first_run, run)
        block = builder.udiv(run_in_matrix, I64(layout.block // RUN))
        half = self.vector(self.halves, SHORT, self.index(block, layout.factors, which))
        of_block = widen_float16(builder, half)
        if not layout.has_small_scales:
            return of_block
        per_run = RUN // layout.group * layout.factors
        small = self.vector(self.smalls, BYTE, self.index(run_in_matrix, per_run, group * layout.factors + which))
        return builder.fmul(of_block, builder.sitofp(small, FLOATS))


def emit_product(tiles: Sequence[TileReader], width: int, x: Any, sums: Any, out: Any) -> None:
    """Writes out [tiles, width, LANES], from the scaled x [columns, width] and its groups' sums [groups, width].

    A group adds scale · (Σ code · x − offset · Σ x) − minimum · Σ x to the total of each tile and row of x.
    """
    reader = tiles[0]
    builder = reader.builder
    layout = reader.layout
    groups = RUN // layout.group
    pairs = [(tile, row) for tile in tiles for row in range(width)]
    totals = {pair: cgutils.alloca_once_value(builder, FLOATS(None)) for pair in pairs}

    with cgutils.for_range(builder, reader.runs) as loop:
        run = loop.index

        def for_each_row(address: Any, per_run: int, place: int) -> list[Any]:
            """Reads [run, place, :] of an array [runs, per_run, width], and spreads each value over a vector."""
            indices = (reader.index(run, per_run * width, place * width + row) for row in range(width))
            return [reader.splat(reader.scalar(address, FLOAT, index)) for index in indices]

        upcoming_codes = {tile: tile.codes(run) for tile in tiles}
        for group in range(groups):
            x_sums = for_each_row(sums, groups, group)
            dots = {(tile, row): builder.fmul(x_sums[row], FLOATS(-float(layout.offset))) for tile, row in pairs}
            for place in range(group * layout.group, (group + 1) * layout.group):
                x_values = for_each_row(x, RUN, place)
                codes = {tile: next(upcoming_codes[tile]) for tile in tiles}
                for tile, row in pairs:
                    dots[tile, row] = reader.multiply_add(codes[tile], x_values[row], dots[tile, row])

            factors = {tile: tile.scale_and_minimum(run, group) for tile in tiles}
            for tile, row in pairs:
                scale, minimum = factors[tile]
                total = reader.multiply_add(scale, dots[tile, row], builder.load(totals[tile, row]))
                if minimum is not None:
                    total = reader.multiply_add(builder.fneg(minimum), x_sums[row], total)
                builder.store(total, totals[tile, row])

    for index, pair in enumerate(pairs):
        builder.store(builder.load(totals[pair]), reader.pointer(out, FLOATS, I64(index)), align=4)


def emit_values(reader: TileReader, out: Any, stride: Any) -> None:
    """Writes the tile's weights, bit for bit the format's, as [columns, LANES] with `stride` floats to a column."""
    builder = reader.builder
    layout = reader.layout
    with cgutils.for_range(builder, reader.runs) as loop:
        run = loop.index
        for place, code in enumerate(reader.codes(run)):
            if place % layout.group == 0:
                scale, minimum = reader.scale_and_minimum(run, place // layout.group)
            unshift = FLOATS(2.0 ** -shift_of(place, layout.bits))
            signed_code = reader.multiply_add(code, unshift, FLOATS(-float(layout.offset)))
            weights = builder.fmul(scale, signed_code)
            if minimum is not None:
                weights = builder.fsub(weights, minimum)
            column = reader.index(run, RUN, place)
            target = reader.pointer(out, FLOAT, builder.mul(column, stride))
            builder.store(weights, builder.bitcast(target, FLOATS.as_pointer()), align=4)
