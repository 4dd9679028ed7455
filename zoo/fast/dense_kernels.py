"""Products with rows of float32, float16 or bfloat16, in float32. numba vectorises these loops by itself."""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, types
from numba.extending import intrinsic

from .block_kernels import KERNEL
from .pointers import floats, integers

SUMS = {"reassoc", "contract"}  # a sum may be reordered, but NaN and infinity keep their meaning


@intrinsic(prefer_literal=True)
def weight(context: Any, kind: Any, address: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = {"F32": ir.FloatType(), "F16": ir.HalfType(), "BF16": ir.IntType(16)}[kind.literal_value]
        value = builder.load(builder.gep(builder.inttoptr(arguments[1], element.as_pointer()), [arguments[2]]))
        if kind.literal_value == "BF16":
            return builder.bitcast(builder.shl(builder.zext(value, ir.IntType(32)), ir.IntType(32)(16)), ir.FloatType())
        return builder.fpext(value, ir.FloatType()) if kind.literal_value == "F16" else value

    return types.float32(kind, types.int64, types.int64), emit


@cache
def dense_kernel(kind: str) -> Any:
    """Like `product_kernel`. Four rows go at once, so that memory is read in four streams and x a quarter as often."""

    def product(descriptor: int, x_address: int, y_address: int, batch: int, first: int, last: int) -> int:
        w, rows, columns, y = (
            integers(descriptor)[0],
            integers(descriptor)[3],
            integers(descriptor)[4],
            floats(y_address),
        )
        stride = (last - first + 3) // 4
        for r0 in range(first, first + stride):
            r1, r2, r3 = min(r0 + stride, last - 1), min(r0 + 2 * stride, last - 1), min(r0 + 3 * stride, last - 1)
            for row in range(batch):
                x = floats(x_address + 4 * row * columns)
                s0 = s1 = s2 = s3 = np.float32(0)
                for column in range(columns):
                    s0 += weight(kind, w, r0 * columns + column) * x[column]
                    s1 += weight(kind, w, r1 * columns + column) * x[column]
                    s2 += weight(kind, w, r2 * columns + column) * x[column]
                    s3 += weight(kind, w, r3 * columns + column) * x[column]
                y[row * rows + r0], y[row * rows + r1], y[row * rows + r2], y[row * rows + r3] = s0, s1, s2, s3
        return 0

    return cfunc(KERNEL, cache=True, error_model="numpy", fastmath=SUMS)(product)
