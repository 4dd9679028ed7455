"""Writes a weight with the scales of the blocks that it came from. New scales would round it a second time."""

from dataclasses import replace

import torch
from torch import Tensor

from refzoo.ops.blocks import FORMATS, block_size, dequantize
from refzoo.ops.grids import Grid, with_codes

from .stored import Stored


def blocks_holding(stored: Stored, values: Tensor) -> Tensor | None:
    """Bytes [rows, n] with the scales of `stored`, for `values` in the file's order. None if one is off the grid."""
    rows = values.detach().cpu().flatten(1)
    matrix = replace(stored, shape=tuple(rows.shape))
    pieces = []
    for start, stop in matrix.pieces():
        piece = _piece_holding(matrix.raw(start, stop), stored.kind, rows[start:stop])
        if piece is None:
            return None
        pieces.append(piece)
    return torch.cat(pieces)


def _piece_holding(data: Tensor, kind: str, values: Tensor) -> Tensor | None:
    # A 16-bit module holds the blocks' values only as its own type rounds them.
    is_unchanged = dequantize(data, kind).to(values.dtype) == values
    if is_unchanged.all():
        return data
    if kind not in FORMATS:
        return None
    blocks = data.view(-1, block_size(kind)[1])
    old_codes = FORMATS[kind](blocks).codes
    new_codes = Grid.of(data, kind).codes(values)
    changed = with_codes(blocks, kind, old_codes.where(is_unchanged.view(old_codes.shape), new_codes)).view(data.shape)
    return changed if torch.equal(dequantize(changed, kind).to(values.dtype), values) else None


def in_file_order(stored: Stored, values: Tensor) -> Tensor:
    if stored.column_order is not None:
        values = values[:, stored.column_order.argsort().to(values.device)]
    return values if stored.row_order is None else values[stored.row_order.argsort().to(values.device)]
