"""Emits the instructions that widen 16-bit floats to float32, exactly. They take one value's bits, or a vector."""

from typing import Any

from llvmlite import ir

from .compiling import CONVERTS_HALVES


def _shaped_like(bits: Any, element: Any) -> Any:
    return ir.VectorType(element, bits.type.count) if isinstance(bits.type, ir.VectorType) else element


def widen_bfloat16(builder: Any, bits: Any) -> Any:
    """A bfloat16 is the upper half of a float32."""
    integer = _shaped_like(bits, ir.IntType(32))
    upper = builder.shl(builder.zext(bits, integer), integer(16))
    return builder.bitcast(upper, _shaped_like(bits, ir.FloatType()))


def widen_float16(builder: Any, bits: Any) -> Any:
    """A float16 has a sign, 5 bits of exponent biased by 15, and 10 of fraction. A float32 has 8, by 127, and 23."""
    single = _shaped_like(bits, ir.FloatType())
    if CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(bits, _shaped_like(bits, ir.HalfType())), single)

    integer = _shaped_like(bits, ir.IntType(32))
    wide = builder.zext(bits, integer)
    sign = builder.shl(builder.and_(wide, integer(0x8000)), integer(16))
    magnitude = builder.and_(wide, integer(0x7FFF))
    exponent = builder.lshr(magnitude, integer(10))
    aligned = builder.shl(magnitude, integer(23 - 10))

    normal = builder.add(aligned, integer((127 - 15) << 23))
    infinite_or_nan = builder.or_(aligned, integer(0xFF << 23))
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, single), single(2.0**-24)), integer)

    result = builder.select(builder.icmp_unsigned("==", exponent, integer(31)), infinite_or_nan, normal)
    result = builder.select(builder.icmp_unsigned("==", exponent, integer(0)), subnormal, result)
    return builder.bitcast(builder.or_(sign, result), single)
