"""Block formats, laid out again for the kernels. No value changes, and the size hardly does.

A tile is 16 rows side by side, so that one vector holds one column of all of them and a product needs
no sum across lanes. Each row's codes, made unsigned, form one stream of bits in 32-bit words.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.ops.blocks import FORMATS, block_size

LANES = 16
WORD_BITS = 32
RUN = 32  # This many codes fill a whole number of words, however many bits each has.


class Layout(NamedTuple):
    bits: int
    offset: int  # A stored code is the format's code plus this.
    group: int  # This many codes share a scale.
    block: int  # This many codes share the float16 factor d.
    has_minimum: bool

    @property
    def factors(self) -> int:
        """How many numbers turn a code into a weight: the scale, and perhaps the minimum."""
        return 2 if self.has_minimum else 1

    @property
    def has_small_scales(self) -> bool:
        """Whether a block has several groups, each with small integers that multiply d and d_min."""
        return self.block > self.group


LAYOUTS = {
    "Q8_0": Layout(8, 128, 32, 32, False),
    "Q4_0": Layout(4, 8, 32, 32, False),
    "Q4_1": Layout(4, 0, 32, 32, True),
    "Q5_0": Layout(5, 16, 32, 32, False),
    "Q5_1": Layout(5, 0, 32, 32, True),
    "Q2_K": Layout(2, 0, 16, 256, True),
    "Q3_K": Layout(3, 4, 16, 256, False),
    "Q4_K": Layout(4, 0, 32, 256, True),
    "Q5_K": Layout(5, 0, 32, 256, True),
    "Q6_K": Layout(6, 32, 16, 256, False),
}


class Tiles(NamedTuple):
    words: Tensor  # int32 [tiles, runs · bits, LANES]
    halves: Tensor  # float16 [tiles, blocks · (1 or 2), LANES]: d, then d_min
    smalls: Tensor  # int8 [tiles, groups · (0, 1 or 2), LANES]: the scale, then the minimum


def empty_tiles(kind: str, rows: int, columns: int, device: torch.device | str = "cpu") -> Tiles:
    layout = LAYOUTS[kind]
    tiles = (rows + LANES - 1) // LANES
    small_groups = columns // layout.group if layout.has_small_scales else 0

    def empty(per_row: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(tiles, per_row, LANES, dtype=dtype, device=device)

    return Tiles(
        words=empty(columns // RUN * layout.bits, torch.int32),
        halves=empty(columns // layout.block * layout.factors, torch.float16),
        smalls=empty(small_groups * layout.factors, torch.int8),
    )


def fill_tiles(tiles: Tiles, first_row: int, data: Tensor, kind: str) -> None:
    """Lays out `data`, the file's bytes of the rows from `first_row`, which starts a tile."""
    layout = LAYOUTS[kind]
    _, block_bytes = block_size(kind)
    padded = F.pad(data, (0, 0, 0, -len(data) % LANES))
    codes, d, d_min, scales, minimums = FORMATS[kind](padded.reshape(-1, block_bytes))
    words = _pack(codes.view(torch.uint8) + layout.offset, layout.bits)

    first_tile = first_row // LANES
    _interleave(tiles.words[first_tile:], words)
    _interleave(tiles.halves[first_tile:], d, d_min)
    if layout.has_small_scales:
        _interleave(tiles.smalls[first_tile:], scales, minimums)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """The words that hold the unsigned codes, a byte each, as one stream with the first code in the lowest bits.

    It overwrites `codes`, since fresh memory costs more than the arithmetic.
    """
    if bits < 8:
        # An int64 has eight codes. Neighbours close ranks: first single codes, then pairs, then fours.
        eights = codes.reshape(-1).view(torch.int64)
        for count, lower_halves in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
            upper = eights >> 8 * count
            upper &= lower_halves
            upper <<= bits * count
            eights &= lower_halves
            eights |= upper
        codes = eights.view(torch.uint8).view(-1, 8)[:, :bits]
    return codes.reshape(-1).view(torch.int32)


def _interleave(target: Tensor, *fields: Tensor | None) -> None:
    """Writes the fields' values in turn into the first tiles of `target`, with each row in its own lane."""
    present = [field for field in fields if field is not None]
    by_row = torch.stack(present, -1).view(-1, LANES, target.shape[1])
    target[: len(by_row)] = by_row.mT
