"""What a thread does with a program: a table of instructions, each a row of integers, most of them addresses.

Every thread runs every instruction on its own share of the work, and then waits for the others.
"""

import math
from enum import IntEnum
from typing import Any

import numpy as np
from numba import cfunc, njit, types

from .dense_kernels import SUMS
from .pointers import call, floats, integers
from .tiles import LANES

WIDTH = 16  # integers in a row: the operation, whether to wait after it, and its operands
compiled = njit(error_model="numpy", fastmath=SUMS)


class Op(IntEnum):
    KERNEL = 0
    NORM = 1
    ROTATE = 2
    STORE = 3
    ATTEND = 4
    ACTIVATE = 5


@compiled
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    return count * thread // threads, count * (thread + 1) // threads


@compiled
def kernel(o: Any, thread: int, threads: int) -> None:
    """Runs a matrix's kernel on a share of its tiles. Then y += bias, and residual += y, where those are given."""
    function, descriptor, x, y, batch, rows, bias, residual = o[0], o[1], o[2], o[3], o[4], o[5], o[6], o[7]
    first, last = share((rows + LANES - 1) // LANES, thread, threads)
    first, last = first * LANES, min(last * LANES, rows)
    if first < last:
        call(function, (descriptor, x, y, batch, first, last))
    for source, target, stride in ((bias, y, 0), (y, residual, rows)):
        if source and target:
            for row in range(batch):
                for index in range(first, last):
                    floats(target)[row * rows + index] += floats(source)[row * stride + index]


@compiled
def norm(o: Any, thread: int, threads: int) -> None:
    """LayerNorm if there is a bias, else RMSNorm."""
    rows, width, weight, bias, eps = o[2], o[3], floats(o[4]), o[5], floats(o[6])[0]
    first, last = share(rows, thread, threads)
    for row in range(first, last):
        x, y = floats(o[0] + 4 * row * width), floats(o[1] + 4 * row * width)
        mean = squares = np.float32(0)
        for index in range(width if bias else 0):
            mean += x[index]
        mean /= np.float32(width)
        for index in range(width):
            squares += (x[index] - mean) * (x[index] - mean)
        scale = np.float32(1 / math.sqrt(squares / width + eps))
        for index in range(width):
            y[index] = (x[index] - mean) * scale * weight[index]
        for index in range(width if bias else 0):
            y[index] += floats(bias)[index]


@compiled
def rotate(o: Any, thread: int, threads: int) -> None:
    """RoPE on half-split pairs, in place."""
    batch, heads, size, pairs = o[1], o[2], o[3], o[4]
    first, last = share(batch * heads, thread, threads)
    for head in range(first, last):
        x, row = floats(o[0] + 4 * head * size), head // heads
        cos, sin = floats(o[5] + 4 * row * pairs), floats(o[6] + 4 * row * pairs)
        for pair in range(pairs):
            a, b = x[pair], x[pair + pairs]
            x[pair], x[pair + pairs] = a * cos[pair] - b * sin[pair], a * sin[pair] + b * cos[pair]


@compiled
def store(o: Any, thread: int, threads: int) -> None:
    """Writes each row's heads into its last slot. The cache's strides are by row, slot and head."""
    batch, heads, size, lengths = o[1], o[2], o[3], integers(o[4])
    first, last = share(batch * heads, thread, threads)
    for head in range(first, last):
        row = head // heads
        slot = floats(o[5] + 4 * (row * o[6] + (lengths[row] - 1) * o[7] + head % heads * o[8]))
        for index in range(size):
            slot[index] = floats(o[0])[head * size + index]


@compiled
def attend(o: Any, thread: int, threads: int) -> None:
    """One query a row, over that row's first `lengths` slots. A thread's heads that share keys read them once."""
    batch, heads, shared, size, scale, lengths = o[2], o[3], o[4], o[5], floats(o[6])[0], integers(o[7])
    group = heads // shared
    head, last = share(batch * heads, thread, threads)
    while head < last:
        row, together = head // heads, min(group - head % group, last - head)
        count, start = lengths[row], row * o[10] + head % heads // group * o[12]
        scores = np.empty((together, count), np.float32)
        for slot in range(count):
            key = floats(o[8] + 4 * (start + slot * o[11]))
            for member in range(together):
                query, total = floats(o[0] + 4 * (head + member) * size), np.float32(0)
                for index in range(size):
                    total += query[index] * key[index]
                scores[member, slot] = total * scale
        sums = np.zeros((together, size), np.float32)
        for member in range(together):
            top, total = np.float32(-np.inf), np.float32(0)
            for slot in range(count):
                top = max(top, scores[member, slot])
            for slot in range(count):
                scores[member, slot] = math.exp(scores[member, slot] - top)
                total += scores[member, slot]
            for slot in range(count):
                scores[member, slot] /= total
        for slot in range(count):
            value = floats(o[9] + 4 * (start + slot * o[11]))
            for member in range(together):
                weight = scores[member, slot]
                for index in range(size):
                    sums[member, index] += weight * value[index]
        for member in range(together):
            for index in range(size):
                floats(o[1])[(head + member) * size + index] = sums[member, index]
        head += together


@compiled
def activate(o: Any, thread: int, threads: int) -> None:
    """SiLU or ReLU in place, times a gate's partner if there is one."""
    x, partner, is_silu = floats(o[0]), o[2], o[3]
    first, last = share(o[1], thread, threads)
    for index in range(first, last):
        value = x[index]
        value = value / (np.float32(1) + math.exp(-value)) if is_silu else np.float32(0) if value < 0 else value
        x[index] = value * floats(partner)[index] if partner else value


@cfunc(types.void(types.int64), cache=True, error_model="numpy")
def work(program: int) -> None:
    """The first row has the number of rows, and OpenMP's functions for a thread's number, their count and a barrier."""
    header, thread, threads = integers(program), 0, 1
    if header[1]:
        thread, threads = call(header[1], ()), call(header[2], ())
    for index in range(1, header[0]):
        row, operands = integers(program + 8 * WIDTH * index), integers(program + 8 * WIDTH * index + 16)
        if row[0] == Op.KERNEL:
            kernel(operands, thread, threads)
        elif row[0] == Op.NORM:
            norm(operands, thread, threads)
        elif row[0] == Op.ROTATE:
            rotate(operands, thread, threads)
        elif row[0] == Op.STORE:
            store(operands, thread, threads)
        elif row[0] == Op.ATTEND:
            attend(operands, thread, threads)
        else:
            activate(operands, thread, threads)
        if row[1] and threads > 1:
            call(header[3], ())
