"""The block formats of `ops/blocks.py` once more, in Triton, reading the file's own bytes.

Each function gives float32 weights [rows, groups, GROUP]. `block` [rows, groups, 1] points at each group's block,
`group` [1, groups, 1] is the group's number in that block, and `place` [1, groups, GROUP] each weight's.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from refzoo.ops.blocks import IQ4_LEVELS

GROUP = constexpr(16)  # No format has a scale for fewer weights.
# Four signed bytes to a word, so that a level is found in registers and not in memory.
LEVELS_0, LEVELS_4, LEVELS_8, LEVELS_12 = (
    constexpr(int.from_bytes(bytes(level % 256 for level in IQ4_LEVELS[start : start + 4]), "little", signed=True))
    for start in range(0, 16, 4)
)


@triton.jit
def field(data: tensor, number: tensor, bits: constexpr, run: constexpr) -> tensor:
    """The entry at `number` of what `ops.blocks.unpack(data, bits, run)` gives."""
    in_a_byte = 8 // bits
    byte = tl.load(data + number // (run * in_a_byte) * run + number % run).to(tl.int32)
    return (byte >> (number // run % in_a_byte * bits)) & ((1 << bits) - 1)


@triton.jit
def half(data: tensor) -> tensor:
    return tl.load(data.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def signed(data: tensor) -> tensor:
    return tl.load(data).to(tl.int8, bitcast=True).to(tl.int32)


@triton.jit
def level(code: tensor) -> tensor:
    word = tl.where(code < 8, tl.where(code < 4, LEVELS_0, LEVELS_4), tl.where(code < 12, LEVELS_8, LEVELS_12))
    return (word << (24 - code % 4 * 8)) >> 24


@triton.jit
def f16(block: tensor, group: tensor, place: tensor) -> tensor:
    return tl.load(block.to(tl.pointer_type(tl.float16)) + place).to(tl.float32)


@triton.jit
def bf16(block: tensor, group: tensor, place: tensor) -> tensor:
    upper_half = tl.load(block.to(tl.pointer_type(tl.int16)) + place).to(tl.int32)
    return (upper_half << 16).to(tl.float32, bitcast=True)


@triton.jit
def q8_0(block: tensor, group: tensor, place: tensor) -> tensor:
    return half(block) * signed(block + 2 + place)


@triton.jit
def q4_0(block: tensor, group: tensor, place: tensor) -> tensor:
    return half(block) * (field(block + 2, place, 4, 16) - 8)


@triton.jit
def q4_1(block: tensor, group: tensor, place: tensor) -> tensor:
    return half(block) * field(block + 4, place, 4, 16) + half(block + 2)


@triton.jit
def q5_0(block: tensor, group: tensor, place: tensor) -> tensor:
    code = field(block + 6, place, 4, 16) | field(block + 2, place, 1, 1) << 4
    return half(block) * (code - 16)


@triton.jit
def q5_1(block: tensor, group: tensor, place: tensor) -> tensor:
    code = field(block + 8, place, 4, 16) | field(block + 4, place, 1, 1) << 4
    return half(block) * code + half(block + 2)


@triton.jit
def q2_k(block: tensor, group: tensor, place: tensor) -> tensor:
    both = tl.load(block + group).to(tl.int32)
    return half(block + 80) * (both & 15) * field(block + 16, place, 2, 32) - half(block + 82) * (both >> 4)


@triton.jit
def q3_k(block: tensor, group: tensor, place: tensor) -> tensor:
    scale = field(block + 96, group, 4, 8) | field(block + 104, group, 2, 4) << 4
    code = field(block + 32, place, 2, 32) | field(block, place, 1, 32) << 2
    return half(block + 108) * (scale - 32) * (code - 4)


@triton.jit
def with_six_bit_groups(block: tensor, group: tensor, code: tensor) -> tensor:
    """Q4_K and Q5_K have a scale and a minimum for each 32 codes, as `ops.blocks.six_bit_groups` reads them."""
    number = group // 2
    first = block + 4 + number % 4
    scales = tl.load(first).to(tl.int32)
    minimums = tl.load(first + 4).to(tl.int32)
    rest = tl.load(first + 8).to(tl.int32)
    scale = tl.where(number < 4, scales & 63, rest & 15 | scales >> 6 << 4)
    minimum = tl.where(number < 4, minimums & 63, rest >> 4 | minimums >> 6 << 4)
    return half(block) * scale * code - half(block + 2) * minimum


@triton.jit
def q4_k(block: tensor, group: tensor, place: tensor) -> tensor:
    return with_six_bit_groups(block, group, field(block + 16, place, 4, 32))


@triton.jit
def q5_k(block: tensor, group: tensor, place: tensor) -> tensor:
    code = field(block + 48, place, 4, 32) | field(block + 16, place, 1, 32) << 4
    return with_six_bit_groups(block, group, code)


@triton.jit
def q6_k(block: tensor, group: tensor, place: tensor) -> tensor:
    code = field(block, place, 4, 64) | field(block + 128, place, 2, 32) << 4
    return half(block + 208) * signed(block + 192 + group) * (code - 32)


@triton.jit
def iq4_nl(block: tensor, group: tensor, place: tensor) -> tensor:
    return half(block) * level(field(block + 2, place, 4, 16))


@triton.jit
def iq4_xs(block: tensor, group: tensor, place: tensor) -> tensor:
    scale = field(block + 4, group // 2, 4, 1) | field(block + 2, group // 2, 2, 1) << 4
    return half(block) * (scale - 32) * level(field(block + 8, place, 4, 16))


READERS = {
    reader.fn.__name__.upper(): reader
    for reader in (f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs)
}
