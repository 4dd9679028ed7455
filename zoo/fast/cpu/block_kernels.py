"""Products with tiles of codes, in float32 throughout. `tile_code.py` emits their inner loops."""

from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import HAS_AVX512, c_function
from .pointers import FLOAT_BYTES, floats, read_integers
from .tile_code import TileReader, emit_product, emit_values, shift_of
from .tiles import LANES, LAYOUTS, RUN

# A kernel takes a matrix's descriptor, x, y, the batch, and a range of rows.
# The descriptor is the address of five integers: the addresses of up to three tensors, the rows and the columns.
KERNEL = types.int32(*[types.int64] * 6)
# This many rows of x share one unpacking of the codes. Their sums must fit the registers.
WIDE = 8 if HAS_AVX512 else 4
# A lone row of x meets this many tiles at once, since memory is read faster in several places than in one.
STREAMS = 4


def _streams(width: int) -> int:
    return STREAMS if width == 1 else 1


@intrinsic(prefer_literal=True)
def multiply_tiles(
    context: Any, kind: Any, width: Any, descriptor: Any, tiles: Any, x: Any, sums: Any, out: Any
) -> Any:
    """Runs the code of `emit_product` on as many of `tiles` as the width has streams."""
    layout = LAYOUTS[kind.literal_value]
    streams = _streams(width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _kind, _width, descriptor, tiles, x, sums, out = arguments
        numbers = cgutils.unpack_tuple(builder, tiles)[:streams]
        readers = [TileReader(builder, layout, descriptor, tile, alone=streams == 1) for tile in numbers]
        emit_product(readers, width.literal_value, x, sums, out)

    return types.void(kind, width, types.int64, tiles, types.int64, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def unpack_tile(context: Any, kind: Any, descriptor: Any, tile: Any, out: Any, stride: Any) -> Any:
    """Runs the code of `emit_values`."""
    layout = LAYOUTS[kind.literal_value]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _kind, descriptor, tile, out, stride = arguments
        emit_values(TileReader(builder, layout, descriptor, tile, alone=True), out, stride)

    return types.void(kind, types.int64, types.int64, types.int64, types.int64), emit


@cache
def product_kernel(kind: str, width: int) -> Any:
    """y [batch, rows] = x [batch, columns] · Wᵀ, for the rows from `first`, which starts a tile, to `last`.

    It takes `width` rows of x at a time.
    """
    layout = LAYOUTS[kind]
    group_size = layout.group
    streams = _streams(width)
    scaling = np.array([2.0 ** -shift_of(place, layout.bits) for place in range(RUN)], np.float32)

    def product(descriptor: int, x_address: int, y_address: int, batch: int, first: int, last: int) -> int:
        _words, _halves, _smalls, rows, columns = read_integers(descriptor, 5)
        x = floats(x_address)
        y = floats(y_address)
        groups = columns // group_size

        # One allocation holds the scaled x [columns, width], its sums [groups, width] and the tiles' results.
        sums_start = columns * width
        results_start = sums_start + groups * width
        scratch = np.zeros(results_start + streams * width * LANES, np.float32)
        scaled_address = np.int64(scratch.ctypes.data)
        sums_address = scaled_address + FLOAT_BYTES * sums_start
        results_address = scaled_address + FLOAT_BYTES * results_start

        first_tile = first // LANES
        final_tile = (last - 1) // LANES
        tiles_per_stream = (final_tile - first_tile) // streams + 1

        for start in range(0, batch, width):
            count = min(width, batch - start)
            for row in range(count):
                for group in range(groups):
                    total = np.float32(0)
                    for column in range(group * group_size, (group + 1) * group_size):
                        value = x[(start + row) * columns + column]
                        total += value
                        # An unsigned index spares numba's check for a negative one.
                        scratch[np.uint64(column * width + row)] = value * scaling[column & (RUN - 1)]
                    scratch[sums_start + group * width + row] = total

            for tile in range(first_tile, first_tile + tiles_per_stream):
                # A stream that has run out of tiles repeats the final one.
                tiles = (
                    tile,
                    min(tile + tiles_per_stream, final_tile),
                    min(tile + 2 * tiles_per_stream, final_tile),
                    min(tile + 3 * tiles_per_stream, final_tile),
                )
                multiply_tiles(kind, width, descriptor, tiles, scaled_address, sums_address, results_address)
                for result in range(streams * count):
                    top = tiles[result // count] * LANES
                    row = start + result % count
                    for lane in range(min(LANES, last - top)):
                        y[row * rows + top + lane] = scratch[results_start + result * LANES + lane]
        return 0

    return c_function(product, KERNEL)


@cache
def values_kernel(kind: str) -> Any:
    """out [columns, stride] = Wᵀ, for the rows from `first` to `last`, which are counted from the row `origin`."""

    def values(descriptor: int, origin: int, out: int, stride: int, first: int, last: int) -> int:
        for top in range(first, last, LANES):
            unpack_tile(kind, descriptor, (origin + top) // LANES, out + FLOAT_BYTES * top, stride)
        return 0

    return c_function(values, KERNEL)
