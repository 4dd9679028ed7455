"""Attention for one query a row and head. In a long context its time is that of reading the cache."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import helper
from .instructions import exp_of_negative, share
from .pointers import FLOAT_BYTES, floats, integers, read_integers
from .tiles import LANES
from .vectors import BYTE, FLOATS, Emitter

STREAMS = 4  # Memory is read faster in several places than in one, so each step takes a slot from each quarter.
AHEAD = 1024  # Each stream is prefetched by this many bytes.
FourAddresses = tuple[int, int, int, int]


def _read_ahead(emitter: Emitter, address: Any, index: Any) -> Any:
    """The vector at `index`."""
    emitter.prefetch(emitter.pointer(address, BYTE, emitter.index(index, LANES * FLOAT_BYTES, AHEAD)))
    return emitter.load(address, FLOATS, index)


@intrinsic
def _four_dots(context: Any, query: Any, keys: Any, vectors: Any) -> Any:
    """The products of a query with the keys at four addresses, over their first `vectors` whole vectors."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        query, keys, vectors = arguments
        emitter = Emitter(builder)
        dots = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(STREAMS)]
        with cgutils.for_range(builder, vectors) as loop:
            asked = emitter.load(query, FLOATS, loop.index)
            for key, dot in zip(cgutils.unpack_tuple(builder, keys), dots, strict=True):
                held = _read_ahead(emitter, key, loop.index)
                builder.store(emitter.multiply_add(asked, held, builder.load(dot)), dot)
        return cgutils.pack_array(builder, [emitter.total(builder.load(dot)) for dot in dots])

    return types.UniTuple(types.float32, STREAMS)(types.int64, keys, types.int64), emit


@intrinsic
def _add_four(context: Any, out: Any, weights: Any, values: Any, vectors: Any) -> Any:
    """out += Σ weight · value, for the values at four addresses, over their first `vectors` whole vectors."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, weights, values, vectors = arguments
        emitter = Emitter(builder)
        factors = [emitter.in_every_lane(weight) for weight in cgutils.unpack_tuple(builder, weights)]
        with cgutils.for_range(builder, vectors) as loop:
            total = emitter.load(out, FLOATS, loop.index)
            for factor, value in zip(factors, cgutils.unpack_tuple(builder, values), strict=True):
                total = emitter.multiply_add(factor, _read_ahead(emitter, value, loop.index), total)
            emitter.store(total, out, loop.index)

    return types.void(types.int64, weights, values, types.int64), emit


@helper
def _four_slots(at: int, stride: int, slots: int, step: int) -> FourAddresses:
    """One from each quarter. The last quarters may run past the end, and then give the final slot again."""
    quarter = (slots + 3) // 4
    first = at + FLOAT_BYTES * stride * step
    apart = FLOAT_BYTES * stride * quarter
    final = at + FLOAT_BYTES * stride * (slots - 1)
    return first, min(first + apart, final), min(first + 2 * apart, final), min(first + 3 * apart, final)


@helper
def _score(queries_at: int, keys_at: int, stride: int, size: int, slots: int, scores: np.ndarray) -> None:
    """scores [members, STREAMS, quarter] = queries [members, size] · keysᵀ."""
    members, _, quarter = scores.shape
    for step in range(quarter):
        keys = _four_slots(keys_at, stride, slots, step)
        for member in range(members):
            query = queries_at + FLOAT_BYTES * member * size
            dots = _four_dots(query, keys, size // LANES)
            for stream in range(STREAMS):
                scores[member, stream, step] = dots[stream]
            for index in range(size - size % LANES, size):
                for stream in range(STREAMS):
                    scores[member, stream, step] += floats(query)[index] * floats(keys[stream])[index]


@helper
def _softmax(scores: np.ndarray, scale: np.float32) -> None:
    """Of scores · scale, in place."""
    top = np.float32(-np.inf)
    for slot in range(len(scores)):
        scores[slot] *= scale
        top = max(top, scores[slot])
    total = np.float32(0)
    for slot in range(len(scores)):
        scores[slot] = exp_of_negative(scores[slot] - top)
        total += scores[slot]
    for slot in range(len(scores)):
        scores[slot] /= total


@helper
def _mix(weights: np.ndarray, values_at: int, stride: int, size: int, slots: int, out_at: int) -> None:
    """out [members, size] = weights [members, STREAMS, quarter] · values."""
    members, _, quarter = weights.shape
    for index in range(members * size):
        floats(out_at)[index] = 0
    for step in range(quarter):
        values = _four_slots(values_at, stride, slots, step)
        for member in range(members):
            out = out_at + FLOAT_BYTES * member * size
            four = (
                weights[member, 0, step],
                weights[member, 1, step],
                weights[member, 2, step],
                weights[member, 3, step],
            )
            _add_four(out, four, values, size // LANES)
            for index in range(size - size % LANES, size):
                for stream in range(STREAMS):
                    floats(out)[index] += four[stream] * floats(values[stream])[index]


def attend(operands: int, thread: int, threads: int) -> None:
    """Over as many slots as the row's length, or the last `window` of them if that is not 0.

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
    group = heads // key_heads
    head, last = share(batch * heads, thread, threads)
    while head < last:
        # Those of this thread's heads that share their keys and values go together, so that these are read once.
        members = min(group - head % group, last - head)
        row = head // heads
        key_head = head % heads // group
        length = integers(lengths_at)[row]
        slots = min(length, window) if window else length
        start = FLOAT_BYTES * (row * row_stride + key_head * head_stride + (length - slots) * slot_stride)
        own = FLOAT_BYTES * head * size

        scores = np.empty((members, STREAMS, (slots + 3) // 4), np.float32)
        _score(queries_at + own, keys_at + start, slot_stride, size, slots, scores)
        for row_of_scores in scores.reshape(members, -1):
            _softmax(row_of_scores[:slots], floats(scale_at)[0])
            row_of_scores[slots:] = 0  # A slot that is given again must not count twice.
        _mix(scores, values_at + start, slot_stride, size, slots, out_at + own)
        head += members
