"""Block formats, laid out again for the kernels. No value changes, and the size hardly does.

A tile is 16 rows side by side, so that one vector holds one column of all of them and a product needs
no sum across lanes. Each row's codes, made unsigned, form one stream of bits in 32-bit words.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from refzoo.ops.blocks import IQ4_LEVELS

LANES = 16
WORD_BITS = 32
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
