"""Block formats, laid out again for the kernels. No value changes, and the size hardly does.

A tile is 16 rows side by side, so that one vector holds one column of all of them and a product needs
no sum across lanes. Each row's codes, made unsigned, form one stream of bits in 32-bit words.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.ops.blocks import FORMATS, IQ4_LEVELS, block_size

LANES = 16
WORD_BITS = 32
QUAD = 4  # Before they are packed, this many codes fill a word, with a byte each.
RUN = 32  # This many codes fill a whole number of words, however many bits each has.


class Layout(NamedTuple):
    bits: int
    offset: int  # The kernels take a code as the format's code plus this, which is never negative.
    group: int  # This many codes share a scale.
    block: int  # This many codes share the float16 factor d.
    has_minimum: bool
    levels: tuple[int, ...] | None = None  # Where there are any, the tiles hold places among them.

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
    "IQ4_NL": Layout(4, 128, 32, 32, False, IQ4_LEVELS),
    "IQ4_XS": Layout(4, 128, 32, 256, False, IQ4_LEVELS),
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
    if len(data) % LANES:
        data = F.pad(data, (0, 0, 0, -len(data) % LANES))
    count = len(data) // LANES
    own = slice(first_row // LANES, first_row // LANES + count)
    fields = FORMATS[kind](data.reshape(-1, block_bytes))

    # With a run's quads on the first axis, every step from here on is one long loop, which PyTorch does fastest.
    by_row = fields.codes.contiguous().view(torch.int32).view(count, LANES, -1, RUN // QUAD)
    quads = by_row.permute(3, 0, 2, 1).contiguous()
    if layout.offset and not layout.levels:
        quads.view(torch.uint8).add_(layout.offset)
    tiles.words[own].view(count, -1, layout.bits, LANES).copy_(_pack(quads, layout.bits).permute(1, 2, 0, 3))

    _interleave(tiles.halves[own], fields.d, fields.d_min)
    if layout.has_small_scales:
        _interleave(tiles.smalls[own], fields.scales, fields.minimums)


def _pack(quads: Tensor, bits: int) -> Tensor:
    """The runs' quads [8, …] to their words [bits, …]: one stream, with the first code in the lowest bits.

    It overwrites `quads`, since fresh memory costs more than the arithmetic.
    """
    if bits == 8:
        return quads
    # The codes of a quad close ranks: the second of each pair moves down to the first, and then the second pair.
    upper = quads >> 8
    upper &= 0x00FF00FF
    quads.add_(upper, alpha=2**bits - 2**8)
    torch.bitwise_right_shift(quads, 16, out=upper)
    quads.add_(upper, alpha=4**bits - 2**16)

    words = torch.zeros_like(quads[:bits])
    for number, quad in enumerate(quads):
        word, shift = divmod(number * QUAD * bits, WORD_BITS)
        words[word].bitwise_or_(quad << shift)
        if shift + QUAD * bits > WORD_BITS:
            words[word + 1].bitwise_or_(quad >> WORD_BITS - shift)
    return words


def _interleave(target: Tensor, *fields: Tensor | None) -> None:
    """Writes the fields' values in turn into the tiles of `target`, with each row in its own lane."""
    present = [field for field in fields if field is not None]
    for place, field in enumerate(present):
        target[:, place :: len(present)] = field.reshape(len(target), LANES, -1).mT
