"""The product of tiles with several rows of x, for every block format.

A few tiles' next columns are unpacked into a panel of floats, which stays in the processor's cache while all the rows
of x meet it. The inner loop is then nothing but multiplying and adding.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .block_kernels import KERNEL
from .compiling import HAS_AVX512, c_function
from .pointers import FLOAT_BYTES, LINE_BYTES, address_of, call, floats_from, read_integers
from .tiles import LANES, RUN
from .vectors import FLOATS, I64, Emitter

# The sums of ROWS rows of x with TILES tiles fill three quarters of the registers.
ROWS = 6
TILES = 4 if HAS_AVX512 else 1
WIDTH = TILES * LANES
RUNS = 16 // TILES  # With so many runs, a panel takes 32 kB.
UNROLLED = 8  # columns in one turn of the inner loop


def emit_panel_product(
    emitter: Emitter, rows: int, panel: ir.Value, columns: ir.Value, x: ir.Value, stride: ir.Value, sums: ir.Value
) -> None:
    """sums [rows, WIDTH] += x [rows, columns] · panel [columns, WIDTH]. A row of x has `stride` floats."""
    builder = emitter.builder
    pairs = [(row, tile) for row in range(rows) for tile in range(TILES)]
    dots = {pair: cgutils.alloca_once_value(builder, FLOATS(None)) for pair in pairs}
    x_rows = [builder.add(x, emitter.index(stride, row * FLOAT_BYTES)) for row in range(rows)]

    with cgutils.for_range(builder, builder.udiv(columns, I64(UNROLLED))) as loop:
        for step in range(UNROLLED):
            column = emitter.index(loop.index, UNROLLED, step)
            weights = [emitter.load(panel, FLOATS, emitter.index(column, TILES, tile)) for tile in range(TILES)]
            for row in range(rows):
                value = emitter.spread(x_rows[row], column)
                for tile in range(TILES):
                    dot = dots[row, tile]
                    builder.store(emitter.multiply_add(weights[tile], value, builder.load(dot)), dot)

    for index, pair in enumerate(pairs):
        total = builder.fadd(emitter.load(sums, FLOATS, I64(index)), builder.load(dots[pair]))
        emitter.store(total, sums, I64(index))


@intrinsic
def multiply_panel(context: Any, rows: Any, panel: Any, columns: Any, x: Any, stride: Any, sums: Any) -> Any:
    """Runs the code of `emit_panel_product` for that number of rows, which is at most ROWS."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, *operands = arguments
        for count in range(1, ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
                emit_panel_product(Emitter(builder), count, *operands)

    return types.void(*[types.int64] * 6), emit


def _product(descriptor: int, x_at: int, y_at: int, batch: int, first: int, last: int) -> int:
    _words, _halves, _smalls, rows, columns, unpack = read_integers(descriptor, 6)
    room = np.empty(RUNS * RUN * WIDTH + LANES, np.float32)
    sums = np.empty((batch, WIDTH), np.float32)
    final_tile = (last - 1) // LANES
    parts = (batch + ROWS - 1) // ROWS

    for top in range(first, last, WIDTH):
        sums.fill(0)
        for first_run in range(0, columns // RUN, RUNS):
            runs = min(RUNS, columns // RUN - first_run)
            panel = address_of(room) + -address_of(room) % LINE_BYTES
            for slot in range(TILES):
                tile = min(top // LANES + slot, final_tile)  # A panel that has run out of tiles repeats the final one.
                call(unpack, (descriptor, tile, first_run, runs, panel + slot * LANES * FLOAT_BYTES, np.int64(TILES)))
            item = 0
            for part in range(parts):
                count = batch // parts + (part < batch % parts)
                x = x_at + FLOAT_BYTES * (item * columns + first_run * RUN)
                multiply_panel(count, panel, runs * RUN, x, columns, address_of(sums) + FLOAT_BYTES * item * WIDTH)
                item += count
        for item in range(batch):
            y = floats_from(y_at, item * rows + top)
            for lane in range(min(WIDTH, last - top)):
                y[lane] = sums[item, lane]
    return 0


@cache
def panel_kernel() -> Any:
    """Like `row_kernel`. The descriptor has a sixth integer, the address of the format's `unpacking_kernel`."""
    return c_function(_product, KERNEL)
