"""Products with rows of float32, float16 or bfloat16, in float32. numba vectorises these loops by itself."""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .block_kernels import KERNEL
from .compiling import c_function
from .pointers import floats, floats_from, read_integers
from .vectors import widen_bfloat16, widen_float16

WIDEN = {"F16": widen_float16, "BF16": widen_bfloat16}


@intrinsic(prefer_literal=True)
def read_weight(context: Any, kind: Any, address: Any, index: Any) -> Any:
    """One value of an array of the type `kind`, as a float32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _kind, address, index = arguments

        def load(element: Any) -> Any:
            return builder.load(builder.gep(builder.inttoptr(address, element.as_pointer()), [index]))

        if kind.literal_value == "F32":
            return load(ir.FloatType())
        return WIDEN[kind.literal_value](builder, load(ir.IntType(16)))

    return types.float32(kind, types.int64, types.int64), emit


@cache
def dense_kernel(kind: str) -> Any:
    """Like `row_kernel`. Four rows go at once, so that memory is read in four streams and x a quarter as often."""

    def product(descriptor: int, x_address: int, y_address: int, batch: int, first: int, last: int) -> int:
        weights, _, _, rows, columns = read_integers(descriptor, 5)
        y = floats(y_address)
        rows_per_stream = (last - first + 3) // 4
        for row0 in range(first, first + rows_per_stream):
            # A stream that has run out of rows repeats the final one.
            row1 = min(row0 + rows_per_stream, last - 1)
            row2 = min(row0 + 2 * rows_per_stream, last - 1)
            row3 = min(row0 + 3 * rows_per_stream, last - 1)
            for item in range(batch):
                x = floats_from(x_address, item * columns)
                sum0 = sum1 = sum2 = sum3 = np.float32(0)
                for column in range(columns):
                    sum0 += read_weight(kind, weights, row0 * columns + column) * x[column]
                    sum1 += read_weight(kind, weights, row1 * columns + column) * x[column]
                    sum2 += read_weight(kind, weights, row2 * columns + column) * x[column]
                    sum3 += read_weight(kind, weights, row3 * columns + column) * x[column]
                y[item * rows + row0] = sum0
                y[item * rows + row1] = sum1
                y[item * rows + row2] = sum2
                y[item * rows + row3] = sum3
        return 0

    return c_function(product, KERNEL, reorder_sums=True)
