"""Raw memory and function pointers inside numba. Addresses travel as integers, which keeps compiled code cacheable."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

I64 = ir.IntType(64)


def _pointer_to(element: Any) -> Any:
    def typed(context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    typed.__name__ = typed.__qualname__ = f"{element}_at"
    return intrinsic(typed)


floats, integers, shorts = map(_pointer_to, (types.float32, types.int64, types.uint16))


@intrinsic
def call(context: Any, address: Any, arguments: Any) -> Any:
    """Calls the C function at `address` with a tuple of 64-bit integers. Gives its `int` result."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count = len(arguments)
        function = builder.inttoptr(values[0], ir.FunctionType(ir.IntType(32), [I64] * count).as_pointer())
        return builder.sext(builder.call(function, [builder.extract_value(values[1], i) for i in range(count)]), I64)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments)) if len(arguments) else arguments), emit
