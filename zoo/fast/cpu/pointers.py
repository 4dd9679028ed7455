"""Raw memory and function pointers inside numba. Addresses travel as integers, which keeps compiled code cacheable."""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from .vectors import I64

FLOAT_BYTES = 4
INTEGER_BYTES = 8
LINE_BYTES = 64  # of the processor's cache


def _cast_to_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def floats(context: Any, address: Any) -> Any:
    """The float32 values from `address` on, to be indexed like an array."""
    return types.CPointer(types.float32)(types.int64), _cast_to_pointer


@intrinsic
def integers(context: Any, address: Any) -> Any:
    """The int64 values from `address` on, to be indexed like an array."""
    return types.CPointer(types.int64)(types.int64), _cast_to_pointer


@njit(inline="always")
def floats_from(address: int, start: int) -> Any:
    """Like `floats`, but without the first `start` values."""
    return floats(address + FLOAT_BYTES * start)


@intrinsic
def address_of(context: Any, array: Any) -> Any:
    """numba frees an array after the last mention of its name, so ask for the address in the loop that uses it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, I64)

    return types.int64(array), emit


@intrinsic(prefer_literal=True)
def read_integers(context: Any, address: Any, count: Any) -> Any:
    """The first `count` int64 values at `address`, as a tuple. The count must be a constant."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = ir.ArrayType(I64, count.literal_value)
        return builder.load(builder.inttoptr(arguments[0], array.as_pointer()))

    return types.UniTuple(types.int64, count.literal_value)(types.int64, count), emit


@intrinsic
def call(context: Any, address: Any, arguments: Any) -> Any:
    """Calls the C function at `address` with a tuple of 64-bit integers. Gives its `int` result."""
    count = len(arguments)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address_value, tuple_value = values
        function_type = ir.FunctionType(ir.IntType(32), [I64] * count)
        function = builder.inttoptr(address_value, function_type.as_pointer())
        result = builder.call(function, [builder.extract_value(tuple_value, index) for index in range(count)])
        return builder.sext(result, I64)

    # numba has a type of its own for the empty tuple.
    tuple_type = types.UniTuple(types.int64, count) if count else arguments
    return types.int64(types.int64, tuple_type), emit
