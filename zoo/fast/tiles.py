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
RUN = 32  # codes that fill a whole number of words, at any width


class Layout(NamedTuple):
    bits: int
    offset: int  # a stored code is the format's plus this
    group: int  # codes that share a scale
    block: int  # codes that share d; a larger block has small integer scales
    has_minimum: bool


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


def empty_tiles(kind: str, rows: int, columns: int, device: str = "cpu") -> Tiles:
    bits, _, group, block, has_minimum = LAYOUTS[kind]
    counts = (
        columns // RUN * bits,
        columns // block * (1 + has_minimum),
        columns // group * (1 + has_minimum) * (block > group),
    )
    dtypes = torch.int32, torch.float16, torch.int8
    return Tiles(
        *(
            torch.empty(-(-rows // LANES), count, LANES, dtype=dtype, device=device)
            for count, dtype in zip(counts, dtypes, strict=True)
        )
    )


def fill_tiles(tiles: Tiles, first_row: int, data: Tensor, kind: str) -> None:
    """Lays out `data`, the file's bytes of the rows from `first_row`, which starts a tile."""
    bits, offset, *_ = LAYOUTS[kind]
    data = F.pad(data, (0, 0, 0, -len(data) % LANES))
    codes, d, d_min, scales, minimums = FORMATS[kind](data.reshape(-1, block_size(kind)[1]))
    runs = (codes.view(torch.uint8) + offset).reshape(-1, RUN).T.contiguous()
    words = torch.zeros(bits, runs.shape[1], dtype=torch.int32)
    for index, code in enumerate(runs):
        word, shift = divmod(index * bits, 32)
        words[word] |= code.int() << shift
        if shift + bits > 32:
            words[word + 1] |= code >> 32 - shift
    for target, parts in zip(tiles, (list(words), (d, d_min), (scales, minimums)), strict=True):
        if target.numel():
            by_row = torch.stack([part for part in parts if part is not None], -1).view(-1, LANES, target.shape[1])
            target[first_row // LANES :][: len(by_row)] = by_row.mT
