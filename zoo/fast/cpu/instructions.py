"""The instructions of a program, apart from the mixers'. Each is compiled when a program first has it.

Every thread runs every instruction on its own share of the work. An instruction starts by naming its operands, in the
order in which `Program.add` takes them. A name that ends in `_at` is an address, which is 0 for an absent tensor.
"""

import math
from enum import IntEnum
from typing import Any

import numpy as np

from .compiling import helper
from .pointers import FLOAT_BYTES, call, floats, floats_from, integers, read_integers
from .tiles import LANES, RUN

SMALLEST_EXPONENT = -87.0  # Below this, exp leaves float32's normal numbers.


class Activation(IntEnum):
    RELU = 0
    SILU = 1
    SIGMOID = 2


@helper
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    """Where this thread's part of `count` items starts and stops."""
    return count * thread // threads, count * (thread + 1) // threads


@helper
def add_into(target: Any, source: Any, first: int, last: int) -> None:
    for index in range(first, last):
        target[index] += source[index]


@helper
def exp_of_negative(x: np.float32) -> np.float32:
    """Within 2e-7 of exp, for x ≤ 0. A loop over `math.exp` would not be vectorised."""
    if not x >= SMALLEST_EXPONENT:
        return np.float32(0) if x < 0 else x  # NaN stays NaN.
    # exp(x) = 2ⁿ · exp(rest), where the rest is so small that eight terms of its series are enough.
    n = np.floor(x * np.float32(math.log2(math.e)) + np.float32(0.5))
    rest = np.float32(np.float64(x) - np.float64(n) * math.log(2))
    series = np.float32(1)
    for term in range(7, 0, -1):
        series = np.float32(1) + series * (rest * np.float32(1 / term))
    return series * np.int32((np.int32(n) + 127) << 23).view(np.float32)


@helper
def sigmoid(x: np.float32) -> np.float32:
    small = exp_of_negative(-abs(x))
    return (small if x < 0 else np.float32(1)) / (np.float32(1) + small)


def kernel(operands: int, thread: int, threads: int) -> None:
    """Runs a matrix's kernel on a share of its tiles. Then y += bias, and residual += y, where those are given."""
    function, descriptor, x_at, y_at, batch, rows, bias_at, residual_at = read_integers(operands, 8)
    first_tile, last_tile = share((rows + LANES - 1) // LANES, thread, threads)
    first = first_tile * LANES
    last = min(last_tile * LANES, rows)
    if first < last:
        call(function, (descriptor, x_at, y_at, batch, first, last))
    if bias_at:
        for item in range(batch):
            add_into(floats_from(y_at, item * rows), floats(bias_at), first, last)
    if residual_at:
        for item in range(batch):
            add_into(floats_from(residual_at, item * rows), floats_from(y_at, item * rows), first, last)


def unpack(operands: int, thread: int, threads: int) -> None:
    """out [columns, stride · LANES] = Wᵀ, for `count` tiles from `origin` on. `function` is an `unpacking_kernel`."""
    function, descriptor, origin, count, columns, out_at, stride = read_integers(operands, 7)
    first, last = share(count, thread, threads)
    for tile in range(first, last):
        out = out_at + FLOAT_BYTES * LANES * tile
        call(function, (descriptor, origin + tile, np.int64(0), columns // RUN, out, stride))


def norm(operands: int, thread: int, threads: int) -> None:
    """(offset + weight) · x / sqrt(Σx² / divisor + eps). With a bias it is LayerNorm, which first centres x."""
    x_at, y_at, rows, width, weight_at, offset, divisor, bias_at, eps_at = read_integers(operands, 9)
    weight = floats(weight_at)
    eps = floats(eps_at)[0]
    first, last = share(rows, thread, threads)
    for row in range(first, last):
        x = floats_from(x_at, row * width)
        y = floats_from(y_at, row * width)

        mean = np.float32(0)
        if bias_at:
            for index in range(width):
                mean += x[index]
        mean /= np.float32(width)

        squares = np.float32(0)
        for index in range(width):
            squares += (x[index] - mean) * (x[index] - mean)
        scale = np.float32(1 / math.sqrt(squares / divisor + eps))

        for index in range(width):
            y[index] = (x[index] - mean) * scale * (np.float32(offset) + weight[index])
        if bias_at:
            add_into(y, floats(bias_at), 0, width)


def rotate(operands: int, thread: int, threads: int) -> None:
    """RoPE on half-split pairs, in place. x is [batch, heads, size]; cos and sin are [batch, pairs]."""
    x_at, batch, heads, size, pairs, cos_at, sin_at = read_integers(operands, 7)
    first, last = share(batch * heads, thread, threads)
    for head in range(first, last):
        row = head // heads
        x = floats_from(x_at, head * size)
        cos = floats_from(cos_at, row * pairs)
        sin = floats_from(sin_at, row * pairs)
        for pair in range(pairs):
            a, b = x[pair], x[pair + pairs]
            x[pair], x[pair + pairs] = a * cos[pair] - b * sin[pair], a * sin[pair] + b * cos[pair]


def store(operands: int, thread: int, threads: int) -> None:
    """Writes x [batch, heads, size] into the last slot that each row has in the cache."""
    x_at, batch, heads, size, lengths_at, cache_at, row_stride, slot_stride, head_stride = read_integers(operands, 9)
    first, last = share(batch * heads, thread, threads)
    for head in range(first, last):
        row = head // heads
        slot = integers(lengths_at)[row] - 1
        source = floats_from(x_at, head * size)
        target = floats_from(cache_at, row * row_stride + slot * slot_stride + head % heads * head_stride)
        for index in range(size):
            target[index] = source[index]


def gather(operands: int, thread: int, threads: int) -> None:
    """y [batch, count] = x [batch, width][:, chosen]."""
    x_at, y_at, batch, width, chosen_at, count = read_integers(operands, 6)
    chosen = integers(chosen_at)
    first, last = share(count, thread, threads)
    for row in range(batch):
        x = floats_from(x_at, row * width)
        y = floats_from(y_at, row * count)
        for index in range(first, last):
            y[index] = x[chosen[index]]


def activate(operands: int, thread: int, threads: int) -> None:
    """In place, and then times a gate's partner if there is one."""
    x_at, count, partner_at, activation = read_integers(operands, 4)
    first, last = share(count, thread, threads)
    x = floats_from(x_at, first)
    for index in range(last - first):
        if activation == Activation.SILU:
            x[index] *= sigmoid(x[index])
        elif activation == Activation.SIGMOID:
            x[index] = sigmoid(x[index])
        elif x[index] < 0:
            x[index] = 0
    if partner_at:
        partner = floats_from(partner_at, first)
        for index in range(last - first):
            x[index] *= partner[index]
