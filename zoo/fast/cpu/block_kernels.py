"""The kernels of each block format, in float32 throughout. `tile_code.py` emits their inner loops."""

from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from .compiling import HAS_AVX512, c_function, helper
from .pointers import FLOAT_BYTES, address_of, floats_from, read_integers
from .tile_code import TileReader, emit_product, emit_values, shift_of
from .tiles import LANES, LAYOUTS, RUN
from .vectors import I64, Emitter

# A product's kernel takes a matrix's descriptor, x, y, the batch, and a range of rows.
# The descriptor is the address of five integers: the addresses of up to three tensors, the rows and the columns.
KERNEL = types.int32(*[types.int64] * 6)
MOST_STREAMS = 4 if HAS_AVX512 else 2  # The registers hold the sums of so many tiles.


@intrinsic(prefer_literal=True)
def multiply_tiles(
    context: Any, kind: Any, streams: Any, descriptor: Any, tiles: Any, x: Any, sums: Any, out: Any
) -> Any:
    """Runs the code of `emit_product` on the `streams` tiles whose numbers lie at the address `tiles`."""
    layout = LAYOUTS[kind.literal_value]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _kind, _streams, descriptor, tiles, x, sums, out = arguments
        numbers = [Emitter(builder).load(tiles, I64, I64(stream)) for stream in range(streams.literal_value)]
        emit_product([TileReader(builder, layout, descriptor, tile) for tile in numbers], x, sums, out)

    return types.void(kind, streams, *[types.int64] * 5), emit


@intrinsic(prefer_literal=True)
def unpack_runs(
    context: Any, kind: Any, descriptor: Any, tile: Any, first_run: Any, runs: Any, out: Any, stride: Any
) -> Any:
    """Runs the code of `emit_values`."""
    layout = LAYOUTS[kind.literal_value]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _kind, descriptor, tile, first_run, runs, out, stride = arguments
        emit_values(TileReader(builder, layout, descriptor, tile), first_run, runs, out, stride)

    return types.void(kind, *[types.int64] * 6), emit


@helper
def _prepare(x_at: int, scaling: np.ndarray, group_size: int, scaled: np.ndarray, sums: np.ndarray) -> None:
    """Fills `scaled` and `sums` from one row of x, as `emit_product` wants them."""
    for run in range(len(scaled) // RUN):
        source = floats_from(x_at, run * RUN)
        target = floats_from(address_of(scaled), run * RUN)
        for place in range(RUN):
            target[place] = source[place] * scaling[place]
    for group in range(len(sums)):
        source = floats_from(x_at, group * group_size)
        total = np.float32(0)
        for place in range(group_size):
            total += source[place]
        sums[group] = total


@cache
def row_kernel(kind: str, streams: int = 1) -> Any:
    """y [batch, rows] = x [batch, columns] · Wᵀ, for the rows from `first`, which starts a tile, to `last`.

    It takes one row of x at a time, and multiplies the codes as it unpacks them, from `streams` tiles at once.
    """
    layout = LAYOUTS[kind]
    group_size = layout.group
    scaling = np.array([2.0 ** -shift_of(place, layout) for place in range(RUN)], np.float32)

    def product(descriptor: int, x_at: int, y_at: int, batch: int, first: int, last: int) -> int:
        _words, _halves, _smalls, rows, columns = read_integers(descriptor, 5)
        scaled = np.empty(columns, np.float32)
        sums = np.empty(columns // group_size, np.float32)
        tiles = np.empty(streams, np.int64)
        results = np.empty((streams, LANES), np.float32)
        first_tile = first // LANES
        final_tile = (last - 1) // LANES
        tiles_per_stream = (final_tile - first_tile) // streams + 1

        for item in range(batch):
            _prepare(x_at + FLOAT_BYTES * item * columns, scaling, group_size, scaled, sums)
            for tile in range(first_tile, first_tile + tiles_per_stream):
                for stream in range(streams):
                    # A stream that has run out of tiles repeats the final one.
                    tiles[stream] = min(tile + stream * tiles_per_stream, final_tile)
                multiply_tiles(
                    kind,
                    streams,
                    descriptor,
                    address_of(tiles),
                    address_of(scaled),
                    address_of(sums),
                    address_of(results),
                )
                for stream in range(streams):
                    top = tiles[stream] * LANES
                    y = floats_from(y_at, item * rows + top)
                    for lane in range(min(LANES, last - top)):
                        y[lane] = results[stream, lane]
        return 0

    return c_function(product, KERNEL)


@cache
def unpacking_kernel(kind: str) -> Any:
    """Writes the weights of some runs of one tile as [columns, LANES], with `stride` vectors to a column."""

    def unpack(descriptor: int, tile: int, first_run: int, runs: int, out: int, stride: int) -> int:
        unpack_runs(kind, descriptor, tile, first_run, runs, out, stride)
        return 0

    return c_function(unpack, KERNEL)
