"""ggml's block formats. Each function splits blocks [N, bytes] into their fields.

All the common formats are one formula, value = d · scale · code − d_min · minimum. A block has one d,
and perhaps one d_min. The K formats add a small integer scale, and perhaps a minimum, for each group
of 16 or 32 codes. In the IQ4 formats, four bits choose the code from sixteen unevenly spaced levels.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from .errors import RefzooError

PLAIN_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Fields(NamedTuple):
    codes: Tensor  # int8 [N, values]
    d: Tensor  # float32 [N, 1]
    d_min: Tensor | None = None  # float32 [N, 1]
    scales: Tensor | None = None  # int8 or uint8 [N, groups]
    minimums: Tensor | None = None  # uint8 [N, groups]
    levels: tuple[int, ...] | None = None  # Where there are any, `codes` holds places among them.

    def steps(self) -> Tensor:
        """[N, groups]: d · scale."""
        return self.d if self.scales is None else self.d * self.scales

    def offsets(self) -> Tensor | None:
        """[N, groups]: d_min · minimum."""
        return self.d_min if self.d_min is None or self.minimums is None else self.d_min * self.minimums


def block_size(kind: str) -> tuple[int, int]:
    """Values and bytes in one block."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def unpack(data: Tensor, bits: int, run: int) -> Tensor:
    """Bytes [N, n] to their `bits`-wide fields. Each `run` bytes give their lowest fields first, then the next."""
    runs = data.unflatten(1, (-1, run))
    fields = torch.stack([runs >> shift for shift in range(0, 8, bits)], 2) & (2**bits - 1)
    return fields.flatten(1).view(torch.int8)


def half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def q8_0(blocks: Tensor) -> Fields:
    d, codes = blocks.split([2, 32], 1)
    return Fields(codes.view(torch.int8), half(d))


def q4_0(blocks: Tensor) -> Fields:
    d, low = blocks.split([2, 16], 1)
    return Fields(unpack(low, 4, 16) - 8, half(d))


def q4_1(blocks: Tensor) -> Fields:
    d, offset, low = blocks.split([2, 2, 16], 1)
    return Fields(unpack(low, 4, 16), half(d), -half(offset))


def q5_0(blocks: Tensor) -> Fields:
    d, high, low = blocks.split([2, 4, 16], 1)
    return Fields((unpack(low, 4, 16) | unpack(high, 1, 1) << 4) - 16, half(d))


def q5_1(blocks: Tensor) -> Fields:
    d, offset, high, low = blocks.split([2, 2, 4, 16], 1)
    return Fields(unpack(low, 4, 16) | unpack(high, 1, 1) << 4, half(d), -half(offset))


def q2_k(blocks: Tensor) -> Fields:
    groups, low, d, d_min = blocks.split([16, 64, 2, 2], 1)
    return Fields(unpack(low, 2, 32), half(d), half(d_min), groups & 15, groups >> 4)


def q3_k(blocks: Tensor) -> Fields:
    high, low, scales_low, scales_high, d = blocks.split([32, 64, 8, 4, 2], 1)
    scales = (unpack(scales_low, 4, 8) | unpack(scales_high, 2, 4) << 4) - 32
    return Fields((unpack(low, 2, 32) | unpack(high, 1, 32) << 2) - 4, half(d), scales=scales)


def six_bit_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums from 12 bytes. The last four of each borrow the first four's top bits."""
    scales, minimums, rest = groups.split(4, 1)
    return (
        torch.cat((scales & 63, rest & 15 | scales >> 6 << 4), 1),
        torch.cat((minimums & 63, rest >> 4 | minimums >> 6 << 4), 1),
    )


def q4_k(blocks: Tensor) -> Fields:
    d, d_min, groups, low = blocks.split([2, 2, 12, 128], 1)
    scales, minimums = six_bit_groups(groups)
    return Fields(unpack(low, 4, 32), half(d), half(d_min), scales, minimums)


def q5_k(blocks: Tensor) -> Fields:
    d, d_min, groups, high, low = blocks.split([2, 2, 12, 32, 128], 1)
    scales, minimums = six_bit_groups(groups)
    return Fields(unpack(low, 4, 32) | unpack(high, 1, 32) << 4, half(d), half(d_min), scales, minimums)


def q6_k(blocks: Tensor) -> Fields:
    low, high, scales, d = blocks.split([128, 64, 16, 2], 1)
    return Fields((unpack(low, 4, 64) | unpack(high, 2, 32) << 4) - 32, half(d), scales=scales.view(torch.int8))


def iq4_nl(blocks: Tensor) -> Fields:
    d, low = blocks.split([2, 16], 1)
    return Fields(unpack(low, 4, 16), half(d), levels=IQ4_LEVELS)


def iq4_xs(blocks: Tensor) -> Fields:
    d, scales_high, scales_low, low = blocks.split([2, 2, 4, 128], 1)
    scales = (unpack(scales_low, 4, 1) | unpack(scales_high, 2, 1) << 4) - 32
    return Fields(unpack(low, 4, 16), half(d), scales=scales, levels=IQ4_LEVELS)


def q1_0(blocks: Tensor) -> Fields:
    d, signs = blocks.split([2, 16], 1)
    return Fields(2 * unpack(signs, 1, 1) - 1, half(d))


def q8_1(blocks: Tensor) -> Fields:
    """The `gguf` package gives this type 40 bytes, which is ggml's early layout, with d and the sum in float32."""
    d, _sum, codes = blocks.split([4, 4, 32], 1)
    return Fields(codes.view(torch.int8), d.contiguous().view(torch.float32))


def q8_k(blocks: Tensor) -> Fields:
    d, codes, _sums = blocks.split([4, 256, 32], 1)
    return Fields(codes.view(torch.int8), d.contiguous().view(torch.float32))


# The `gguf` package names these types but cannot dequantise them, and we have no kernels for them.
RARE_FORMATS = {"Q1_0": q1_0, "Q8_1": q8_1, "Q8_K": q8_k}
FORMATS: dict[str, Callable[[Tensor], Fields]] = {
    split.__name__.upper(): split
    for split in (q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs)
}


@cache
def can_dequantize(kind: str) -> bool:
    try:
        return (
            kind in PLAIN_TYPES or dequantize(torch.zeros(1, block_size(kind)[1], dtype=torch.uint8), kind).numel() > 0
        )
    except (KeyError, RefzooError):
        return False


def dequantize(data: Tensor, kind: str) -> Tensor:
    """Rows of bytes [..., n] to rows of values: float32 for a block type such as "Q4_K", else the stored dtype."""
    if kind in PLAIN_TYPES:
        return data.view(PLAIN_TYPES[kind])
    split = FORMATS.get(kind) or RARE_FORMATS.get(kind)
    if split is None:
        return _dequantize_with_gguf(data, kind)
    fields = split(data.reshape(-1, block_size(kind)[1]))
    return values_of(fields).reshape(*data.shape[:-1], -1)


def values_of(fields: Fields) -> Tensor:
    """float32 [N, groups, values in a group]."""
    codes = fields.codes
    steps = fields.steps()
    offsets = fields.offsets()
    if fields.levels:
        codes = steps.new_tensor(fields.levels).index_select(0, codes.int().flatten()).view(codes.shape)
    values = codes.float().unflatten(1, (steps.shape[1], -1)).mul_(steps[..., None])
    if offsets is not None:
        values -= offsets[..., None]
    return values


def _dequantize_with_gguf(data: Tensor, kind: str) -> Tensor:
    try:
        with np.errstate(all="ignore"):
            values = gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[kind])
    except (KeyError, NotImplementedError):
        raise RefzooError(f"block type {kind} cannot be dequantised; use another file, such as Q8_0") from None
    return torch.from_numpy(values).to(data.device)
