"""Lays a file's blocks out as tiles.

A block becomes some cells of its row's lane: words, halves and smalls. Each bit of a cell is one of the block's bits,
perhaps inverted, or a constant. So one kernel serves every format, with a table of moves that says where each goes.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache
from threading import Lock

import numpy as np
import torch
from llvmlite import ir
from numba.core.cgutils import alloca_once, alloca_once_value, for_range
from torch import Tensor
from torch.nn import functional as F

from refzoo.ops.blocks import FORMATS, block_size

from .compiling import emitted_function
from .tiles import LANES, LAYOUTS, WORD_BITS, Tiles
from .vectors import BYTE, I64, INT, INTS, SHORT, Emitter

WORD_BYTES = 4
ONES = 63  # The kernel sets every bit of this word, for moves that invert. No block has so many words.
_preparing = Lock()  # Without it, each reading thread would compile the kernel for itself.


def fill_tiles(tiles: Tiles, first_row: int, data: Tensor, kind: str) -> None:
    """Lays out `data`, the file's bytes of the rows from `first_row`, which starts a tile."""
    if len(data) % LANES:
        data = F.pad(data, (0, 0, 0, -len(data) % LANES))
    data = data.contiguous()
    _, block_bytes = block_size(kind)
    operands = [data.data_ptr(), len(data) // LANES, data.shape[1] // block_bytes, block_bytes]
    with _preparing:
        kernel = _kernel()
        tables = _tables(kind)
    for part, table in zip(tiles, tables, strict=True):
        operands += [part[first_row // LANES].data_ptr(), table.ctypes.data, *table.shape[:2]]
    kernel(*operands)


def _cell_bits(blocks: np.ndarray, kind: str) -> list[np.ndarray]:
    """The bits [N, cells, bits of a cell] of the words, the halves and the smalls that blocks [N, bytes] become."""
    layout = LAYOUTS[kind]
    fields = FORMATS[kind](torch.from_numpy(blocks))

    def bits(*values: Tensor | None, dtype: type, width: int) -> np.ndarray:
        present: list[np.ndarray] = [field.numpy().astype(dtype) for field in values if field is not None]
        in_turn = np.stack(present, 2) if present else np.empty((len(blocks), 0), dtype)
        return np.unpackbits(in_turn.reshape(len(blocks), -1, 1).view(np.uint8), 2, width, bitorder="little")

    codes = fields.codes if layout.levels else fields.codes.int() + layout.offset
    return [
        bits(codes, dtype=np.uint8, width=layout.bits).reshape(len(blocks), -1, WORD_BITS),
        bits(fields.d, fields.d_min, dtype=np.float16, width=16),
        bits(fields.scales, fields.minimums, dtype=np.uint8, width=8),
    ]


@cache
def _tables(kind: str) -> list[np.ndarray]:
    """The moves of the words, the halves and the smalls, found by setting each of a block's bits alone."""
    _, block_bytes = block_size(kind)
    # The last probe has no bit set.
    probes = np.packbits(np.eye(8 * block_bytes + 1, 8 * block_bytes, dtype=bool), 1, bitorder="little")
    return [_moves(bits[:-1] != bits[-1], bits[-1], block_bytes) for bits in _cell_bits(probes, kind)]


def _moves(changes: np.ndarray, of_zeros: np.ndarray, block_bytes: int) -> np.ndarray:
    """[cells, moves, 3]. A move names a word of the block, how far to rotate it left, and a mask of the bits to keep.

    A cell is the exclusive or of its moves. `changes` [the block's bits, cells, bits] says which bits follow which.
    """
    masks: list[Counter[tuple[int, int]]] = [Counter() for _ in of_zeros]
    for cell, bit in np.argwhere(of_zeros).tolist():
        masks[cell][ONES, 0] += 1 << bit
    for source, cell, bit in np.transpose(np.unravel_index(np.flatnonzero(changes), changes.shape)).tolist():
        word = source // WORD_BITS
        start = min(WORD_BYTES * word, block_bytes - WORD_BYTES)
        masks[cell][word, (bit - source + 8 * start) % WORD_BITS] += 1 << bit
    table = np.zeros((len(masks), max(map(len, masks), default=0), 3), np.uint32)
    for moves, found in zip(table, masks, strict=True):
        moves[: len(found)] = [(word, rotation, mask) for (word, rotation), mask in found.items()]
    return table


@cache
def _kernel() -> Callable[..., None]:
    return emitted_function(_emit_tiling, operands=16)


def _emit_tiling(builder: ir.IRBuilder) -> None:
    """It takes 16 rows' blocks at a time, puts each word of them in one vector, and makes every cell from those."""
    emitter = Emitter(builder)
    data, tiles, blocks, block_bytes, *parts = builder.function.args
    row_bytes = builder.mul(blocks, block_bytes)
    words = builder.ptrtoint(alloca_once(builder, INTS, ONES + 1), I64)
    emitter.store(INTS(-1), words, I64(ONES))
    word_count = builder.udiv(builder.add(block_bytes, I64(WORD_BYTES - 1)), I64(WORD_BYTES))
    last_start = builder.sub(block_bytes, I64(WORD_BYTES))

    with for_range(builder, tiles) as tile, for_range(builder, blocks) as block:
        first_block = builder.add(builder.mul(emitter.index(tile.index, LANES), blocks), block.index)
        address = builder.add(data, builder.mul(first_block, block_bytes))
        with for_range(builder, word_count) as word:
            # Where a block is not whole words, its last word overlaps the one before, so nothing is read past it.
            start = emitter.index(word.index, WORD_BYTES)
            start = builder.select(builder.icmp_signed("<", start, last_start), start, last_start)
            for lane in range(LANES):
                source = builder.add(builder.add(address, start), emitter.index(row_bytes, lane))
                emitter.store(emitter.load(source, INT, I64(0)), words, emitter.index(word.index, LANES, lane))
        number = builder.add(builder.mul(tile.index, blocks), block.index)
        for place, element in enumerate((INT, SHORT, BYTE)):
            out, table, cells, moves = parts[4 * place : 4 * place + 4]
            with for_range(builder, cells) as cell:
                value = _emit_cell(emitter, words, table, builder.mul(cell.index, moves), moves)
                index = builder.add(builder.mul(number, cells), cell.index)
                emitter.store(builder.trunc(value, ir.VectorType(element, LANES)), out, index)


def _emit_cell(emitter: Emitter, words: ir.Value, table: ir.Value, first_move: ir.Value, moves: ir.Value) -> ir.Value:
    builder = emitter.builder
    cell = alloca_once_value(builder, INTS(0))
    with for_range(builder, moves) as move:
        row = builder.add(first_move, move.index)
        word, rotation, mask = (emitter.load(table, INT, emitter.index(row, 3, field)) for field in range(3))
        source = emitter.load(words, INTS, builder.zext(word, I64))
        left = emitter.in_every_lane(rotation)
        right = builder.and_(builder.neg(left), INTS(WORD_BITS - 1))
        rotated = builder.or_(builder.shl(source, left), builder.lshr(source, right))
        builder.store(builder.xor(builder.load(cell), builder.and_(rotated, emitter.in_every_lane(mask))), cell)
    return builder.load(cell)
