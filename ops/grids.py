"""Rounding onto ggml's blocks. With its scales fixed, a block can hold only the values of a grid.

`blocks.py` says where each format keeps its codes. Nothing here says it again: `bit_places` reads it off that code.
"""

from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .blocks import FORMATS, block_size

# llama.cpp tries these codes for the largest value of a Q6_K group, and of equally good ones takes the first.
Q6_K_EXTREMES = [-32.0] + [-32 - tenths / 10 for tenths in range(-9, 10) if tenths]
NEGLIGIBLE = 1e-15


class BitPlaces(NamedTuple):
    """For each bit of a block, which bit of which code it is."""

    codes: Tensor  # [bits]
    masks: Tensor  # uint8 [bits]; 0 for a bit of a scale
    zero: int  # the code whose bits are all clear
    lowest: int
    highest: int


@cache
def bit_places(kind: str) -> BitPlaces:
    """Sets each bit of an empty block in turn, and sees which code changes."""
    _, size = block_size(kind)
    one_bit_each = _bytes_of(torch.eye(8 * size, dtype=torch.bool, device="cpu"))
    zero = int(FORMATS[kind](torch.zeros_like(one_bit_each[:1])).codes[0, 0])
    changes = FORMATS[kind](one_bit_each).codes.int() - zero  # [bits, codes]
    masks, codes = changes.abs().max(1)
    lowest = zero + int(changes[:, 0].clamp(max=0).sum())
    highest = zero + int(changes[:, 0].clamp(min=0).sum())
    return BitPlaces(codes, masks.to(torch.uint8), zero, lowest, highest)


def _bytes_of(bits: Tensor) -> Tensor:
    """Bits [N, 8n] as bytes [N, n], the lowest bit first."""
    weights = 2 ** torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits.unflatten(1, (-1, 8)) * weights).sum(2, dtype=torch.uint8)


def with_codes(blocks: Tensor, kind: str, codes: Tensor) -> Tensor:
    """The blocks [N, bytes] with their scales, and with other int8 codes [N, values]."""
    places = bit_places(kind)
    unsigned = (codes - places.zero).view(torch.uint8)
    bits = (unsigned.index_select(1, places.codes) & places.masks).bool()
    return blocks & _bytes_of(places.masks[None] == 0) | _bytes_of(bits)


class Grid(NamedTuple):
    """value = step · level − offset, where a level is the code itself, or for the IQ4 types the one that it chooses.

    The methods that end in _ overwrite their argument. Training calls them for every weight in every step.
    """

    kind: str
    steps: Tensor  # [rows, groups, 1]
    offsets: Tensor | None
    levels: Tensor | None

    @classmethod
    def of(cls, data: Tensor, kind: str) -> Self:
        """The grid of rows of blocks [rows, bytes]."""
        fields = FORMATS[kind](data.reshape(-1, block_size(kind)[1]))
        steps = fields.steps().view(len(data), -1, 1)
        offsets = fields.offsets()
        if offsets is not None:
            offsets = offsets.view(len(data), -1, 1)
        levels = steps.new_tensor(fields.levels) if fields.levels else None
        return cls(kind, steps, offsets, levels)

    @property
    def gap(self) -> float:
        """The least distance between two levels."""
        return 1.0 if self.levels is None else float(self.levels.diff().min())

    def in_steps_(self, values: Tensor) -> Tensor:
        """Values [rows, columns] on the levels' scale, as [rows, groups, n]. A group with no step is at 0."""
        grouped = values.unflatten(1, (self.steps.shape[1], -1))
        if self.offsets is not None:
            grouped += self.offsets
        return grouped.mul_(self.steps.reciprocal().nan_to_num_(posinf=0, neginf=0))

    def values_(self, in_steps: Tensor) -> Tensor:
        """Undoes `in_steps_`, with the very arithmetic of `dequantize`."""
        in_steps *= self.steps
        if self.offsets is not None:
            in_steps -= self.offsets
        return in_steps.flatten(1)

    def nearest_(self, in_steps: Tensor) -> Tensor:
        codes = self._codes_(in_steps)
        return codes if self.levels is None else self.levels[codes]

    def codes(self, values: Tensor) -> Tensor:
        """int8 [blocks, values]: those that come nearest to `values` [rows, columns]."""
        codes = self._codes_(self.in_steps_(values.to(torch.float32, copy=True)))
        return codes.to(torch.int8).view(-1, block_size(self.kind)[0])

    def _codes_(self, in_steps: Tensor) -> Tensor:
        if self.levels is not None:
            return torch.bucketize(in_steps, (self.levels[1:] + self.levels[:-1]) / 2)
        places = bit_places(self.kind)
        return in_steps.round_().clamp_(places.lowest, places.highest)


def quantize_q6_k(values: Tensor) -> Tensor:
    """Float32 [N, 256] as blocks [N, 210]. The `gguf` package cannot write this type, which a Q4_0 file needs."""
    scales = _q6_k_group_scales(values.view(-1, 16)).view(-1, 16)
    to_bytes = (-128 / _extreme(scales)).nan_to_num(posinf=0, neginf=0)
    blocks = torch.zeros(len(values), 210, dtype=torch.uint8, device=values.device)
    blocks[:, 192:208] = (scales * to_bytes).round().clamp(max=127).to(torch.int8).view(torch.uint8)
    blocks[:, 208:] = to_bytes.reciprocal().nan_to_num(posinf=0).half().view(torch.uint8)
    return with_codes(blocks, "Q6_K", Grid.of(blocks, "Q6_K").codes(values))


def _q6_k_group_scales(groups: Tensor) -> Tensor:
    """[N, 1]: the scale with the least squared error, in which each value counts by its own square."""
    extreme = _extreme(groups)
    weights = groups.square()
    best_scale = best_fit = torch.zeros_like(extreme)
    for code in Q6_K_EXTREMES:
        codes = (code / extreme * groups).round_().clamp_(-32, 31)
        weighted = weights * codes
        overlap = (weighted * groups).sum(1, keepdim=True)
        scale = overlap / (weighted * codes).sum(1, keepdim=True)
        is_better = (scale * overlap > best_fit) & (extreme.abs() >= NEGLIGIBLE)
        best_scale = scale.where(is_better, best_scale)
        best_fit = (scale * overlap).where(is_better, best_fit)
    return best_scale


def _extreme(rows: Tensor) -> Tensor:
    """Each row's value of the largest size, with its sign."""
    return rows.gather(1, rows.abs().argmax(1, keepdim=True))
