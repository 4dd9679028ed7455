"""What a thread does with a program: a table of instructions, each a row of integers, most of them addresses.

Every thread runs every instruction on its own share of the work, and then waits for the others.
Each instruction's function starts by naming its operands, in the order in which `Program.add` takes them.
A name that ends in `_at` is an address, which is 0 for a tensor that is absent.
"""

import math
from enum import IntEnum
from typing import Any

import numpy as np
from numba import njit, types

from .compiling import SUMS, c_function
from .pointers import INTEGER_BYTES, call, floats, floats_from, integers, read_integers
from .tiles import LANES

WIDTH = 16  # A row has this many integers: the operation, whether to wait after it, and its operands.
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
    """Where this thread's part of `count` items starts and stops."""
    return count * thread // threads, count * (thread + 1) // threads


@compiled
def add_into(target: Any, source: Any, first: int, last: int) -> None:
    for index in range(first, last):
        target[index] += source[index]


@compiled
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


@compiled
def norm(operands: int, thread: int, threads: int) -> None:
    """LayerNorm if there is a bias, else RMSNorm."""
    x_at, y_at, rows, width, weight_at, bias_at, eps_at = read_integers(operands, 7)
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
        scale = np.float32(1 / math.sqrt(squares / width + eps))

        for index in range(width):
            y[index] = (x[index] - mean) * scale * weight[index]
        if bias_at:
            add_into(y, floats(bias_at), 0, width)


@compiled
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


@compiled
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


@compiled
def softmax_rows(scores: Any) -> None:
    rows, slots = scores.shape
    for row in range(rows):
        top = np.float32(-np.inf)
        for slot in range(slots):
            top = max(top, scores[row, slot])
        total = np.float32(0)
        for slot in range(slots):
            scores[row, slot] = math.exp(scores[row, slot] - top)
            total += scores[row, slot]
        for slot in range(slots):
            scores[row, slot] /= total


@compiled
def attend(operands: int, thread: int, threads: int) -> None:
    """One query a row and head, over as many slots as the row's length, or the last `window` of them if that is not 0.

    The strides serve both keys and values.
    """
    (
        queries_at,
        out_at,
        batch,
        heads,
        key_heads,
        size,
        scale_at,
        lengths_at,
        keys_at,
        values_at,
        row_stride,
        slot_stride,
        head_stride,
        window,
    ) = read_integers(operands, 14)
    scale = floats(scale_at)[0]
    group = heads // key_heads
    head, last = share(batch * heads, thread, threads)
    while head < last:
        # Those of this thread's heads that share their keys and values go together, so that these are read once.
        members = min(group - head % group, last - head)
        row = head // heads
        key_head = head % heads // group
        length = integers(lengths_at)[row]
        slots = min(length, window) if window else length
        start = row * row_stride + key_head * head_stride + (length - slots) * slot_stride

        scores = np.empty((members, slots), np.float32)
        for slot in range(slots):
            key = floats_from(keys_at, start + slot * slot_stride)
            for member in range(members):
                query = floats_from(queries_at, (head + member) * size)
                dot = np.float32(0)
                for index in range(size):
                    dot += query[index] * key[index]
                scores[member, slot] = dot * scale
        softmax_rows(scores)

        sums = np.zeros((members, size), np.float32)
        for slot in range(slots):
            value = floats_from(values_at, start + slot * slot_stride)
            for member in range(members):
                weight = scores[member, slot]
                for index in range(size):
                    sums[member, index] += weight * value[index]

        for member in range(members):
            out = floats_from(out_at, (head + member) * size)
            for index in range(size):
                out[index] = sums[member, index]
        head += members


@compiled
def activate(operands: int, thread: int, threads: int) -> None:
    """SiLU or ReLU in place, times a gate's partner if there is one."""
    x_at, count, partner_at, is_silu = read_integers(operands, 4)
    x = floats(x_at)
    first, last = share(count, thread, threads)
    for index in range(first, last):
        value = x[index]
        if is_silu:
            value /= np.float32(1) + math.exp(-value)
        elif value < 0:
            value = np.float32(0)
        if partner_at:
            value *= floats(partner_at)[index]
        x[index] = value


def run_share(table: int) -> None:
    """The table's first row is a header: the number of rows, and three of OpenMP's functions, or zeros without it."""
    rows, get_thread, get_threads, barrier = read_integers(table, 4)
    thread = call(get_thread, ()) if get_thread else 0
    threads = call(get_threads, ()) if get_threads else 1
    for index in range(1, rows):
        row = table + INTEGER_BYTES * WIDTH * index
        op, wait = read_integers(row, 2)
        operands = row + INTEGER_BYTES * 2
        if op == Op.KERNEL:
            kernel(operands, thread, threads)
        elif op == Op.NORM:
            norm(operands, thread, threads)
        elif op == Op.ROTATE:
            rotate(operands, thread, threads)
        elif op == Op.STORE:
            store(operands, thread, threads)
        elif op == Op.ATTEND:
            attend(operands, thread, threads)
        else:
            activate(operands, thread, threads)
        if wait and threads > 1:
            call(barrier, ())


work = c_function(run_share, types.void(types.int64))
