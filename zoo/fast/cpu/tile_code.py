"""Emits the inner loops over tiles: a product with one row of x, and unpacking."""

from collections.abc import Iterator, Sequence
from functools import reduce

from llvmlite import ir
from numba.core import cgutils

from .tiles import LANES, RUN, WORD_BITS, Layout
from .vectors import BYTE, FLOATS, I64, INT, INTS, SHORT, Emitter, widen_float16

AHEAD = 32  # A tile is prefetched by this many vectors.


def shift_of(place: int, layout: Layout) -> int:
    """How far above bit 0 the code at this place of a run is left.

    A code is masked where it lies in its word, which saves a shift, and x is scaled down by as much.
    The top code is shifted down all the same, since its highest bit would be read as a sign.
    """
    shift = place * layout.bits % WORD_BITS
    bits = layout.bits
    if layout.levels:  # A level takes up the whole byte in which its place lay.
        shift -= shift % 8
        bits = 8
    return shift if shift + bits < WORD_BITS else 0


class TileReader(Emitter):
    """Emits the instructions that read one tile."""

    def __init__(self, builder: ir.IRBuilder, layout: Layout, descriptor: ir.Value, tile: ir.Value) -> None:
        super().__init__(builder)
        self.layout = layout
        fields = [self.load(descriptor, I64, I64(field)) for field in range(5)]
        self.words, self.halves, self.smalls, _rows, columns = fields
        self.runs = builder.udiv(columns, I64(RUN))
        self.first_run = builder.mul(tile, self.runs)

    def vector(self, address: ir.Value, element: ir.Type, index: ir.Value) -> ir.Value:
        vector_type = ir.VectorType(element, LANES)
        self.prefetch(self.pointer(address, vector_type, self.builder.add(index, I64(AHEAD))))
        return self.load(address, vector_type, index)

    def codes(self, run: ir.Value) -> Iterator[ir.Value]:
        """Each of the run's codes as floats, plus the layout's offset and times 2 ** shift_of."""
        builder = self.builder
        bits = self.layout.bits
        run_in_matrix = builder.add(self.first_run, run)
        words: list[ir.Value] = []
        for place in range(RUN):
            word, shift = divmod(place * bits, WORD_BITS)
            is_split = shift + bits > WORD_BITS
            # A word is read as late as can be, so that it takes up no register before.
            if word + is_split == len(words):
                words.append(self.vector(self.words, INT, self.index(run_in_matrix, bits, len(words))))
                levels = self._levels(words[-1])
            kept = shift_of(place, self.layout)
            if levels:
                code = builder.lshr(levels[place % 2], INTS(shift - shift % 8 - kept))
                mask = 0xFF
            else:
                code = builder.lshr(words[word], INTS(shift - kept))
                mask = 2**bits - 1
            if is_split:
                code = builder.or_(code, builder.shl(words[word + 1], INTS(WORD_BITS - shift)))
            yield builder.sitofp(builder.and_(code, INTS(mask << kept)), FLOATS)

    def _levels(self, word: ir.Value) -> list[ir.Value]:
        """Those of a word's even places and of its odd ones, a byte each. It is empty if the format has none."""
        if not self.layout.levels:
            return []
        table = [level + self.layout.offset for level in self.layout.levels]
        halves = (word, self.builder.lshr(word, INTS(4)))
        return [self.look_up(table, self.builder.and_(half, INTS(0x0F0F0F0F))) for half in halves]

    def scale_and_minimum(self, run: ir.Value, group: int) -> tuple[ir.Value, ir.Value | None]:
        """The factors of one group of the run. The minimum is None if the format has none."""
        scale = self._factor(run, group, 0)
        minimum = self._factor(run, group, 1) if self.layout.has_minimum else None
        return scale, minimum

    def _factor(self, run: ir.Value, group: int, which: int) -> ir.Value:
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


def emit_product(tiles: Sequence[TileReader], x: ir.Value, sums: ir.Value, out: ir.Value) -> None:
    """Writes out [tiles, LANES], from the scaled x [columns] and its groups' sums.

    A group adds scale · (Σ code · x − offset · Σ x) − minimum · Σ x to the total of each tile.
    """
    reader = tiles[0]
    builder = reader.builder
    layout = reader.layout
    groups = RUN // layout.group
    chains = 2 if len(tiles) == 1 else 1  # A single sum would wait for itself at every code.
    totals = {tile: cgutils.alloca_once_value(builder, FLOATS(None)) for tile in tiles}

    with cgutils.for_range(builder, reader.runs) as loop:
        run = loop.index
        upcoming_codes = {tile: tile.codes(run) for tile in tiles}
        for group in range(groups):
            x_sum = reader.spread(sums, reader.index(run, groups, group))
            start = builder.fmul(x_sum, FLOATS(-float(layout.offset))) if layout.offset else FLOATS(None)
            dots = {tile: [start] + [FLOATS(None)] * (chains - 1) for tile in tiles}
            for place in range(group * layout.group, (group + 1) * layout.group):
                x_value = reader.spread(x, reader.index(run, RUN, place))
                chain = place % chains
                for tile in tiles:
                    dots[tile][chain] = reader.multiply_add(next(upcoming_codes[tile]), x_value, dots[tile][chain])

            for tile in tiles:
                scale, minimum = tile.scale_and_minimum(run, group)
                total = reader.multiply_add(scale, reduce(builder.fadd, dots[tile]), builder.load(totals[tile]))
                if minimum is not None:
                    total = reader.multiply_add(builder.fneg(minimum), x_sum, total)
                builder.store(total, totals[tile])

    for index, tile in enumerate(tiles):
        reader.store(builder.load(totals[tile]), out, I64(index))


def emit_values(reader: TileReader, first_run: ir.Value, runs: ir.Value, out: ir.Value, stride: ir.Value) -> None:
    """Writes some runs' weights, bit for bit the format's, as [columns, LANES] with `stride` vectors to a column."""
    builder = reader.builder
    layout = reader.layout
    with cgutils.for_range(builder, runs) as loop:
        run = builder.add(first_run, loop.index)
        for place, code in enumerate(reader.codes(run)):
            if place % layout.group == 0:
                scale, minimum = reader.scale_and_minimum(run, place // layout.group)
            unshift = FLOATS(2.0 ** -shift_of(place, layout))
            signed_code = reader.multiply_add(code, unshift, FLOATS(-float(layout.offset)))
            if minimum is None:
                weights = builder.fmul(scale, signed_code)
            else:  # A float32 holds this product exactly, so fusing it with the difference changes no bit.
                weights = reader.multiply_add(scale, signed_code, builder.fneg(minimum))
            reader.store(weights, out, builder.mul(reader.index(loop.index, RUN, place), stride))
