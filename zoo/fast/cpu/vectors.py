"""Emits instructions on LLVM vectors of 16 lanes, which become AVX-512, AVX2 or NEON.

Left to itself, numba vectorises the kernels' inner loops several times slower. In code that emits, Python's loops are
unrolled; only `cgutils.for_range` makes a loop in the result.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from .compiling import BYTES_LOOKED_UP, CONVERTS_HALVES
from .tiles import LANES

BYTE = ir.IntType(8)
SHORT = ir.IntType(16)
INT = ir.IntType(32)
I64 = ir.IntType(64)
FLOAT = ir.FloatType()
INTS = ir.VectorType(INT, LANES)
FLOATS = ir.VectorType(FLOAT, LANES)
LOOK_UPS = {32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}


class Emitter:
    """Addresses and indices are 64-bit integers."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def index(self, base: ir.Value, times: int, plus: int = 0) -> ir.Value:
        return self.builder.add(self.builder.mul(base, I64(times)), I64(plus))

    def pointer(self, address: ir.Value, element: ir.Type, index: ir.Value) -> ir.Value:
        return self.builder.gep(self.builder.inttoptr(address, element.as_pointer()), [index])

    def load(self, address: ir.Value, element: ir.Type, index: ir.Value) -> ir.Value:
        return self.builder.load(self.pointer(address, element, index), align=1)

    def store(self, value: ir.Value, address: ir.Value, index: ir.Value) -> None:
        self.builder.store(value, self.pointer(address, value.type, index), align=1)

    def prefetch(self, pointer: ir.Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        # The three flags ask for a read, into the nearest cache, of data and not of code.
        self.builder.call(function, [self.builder.bitcast(pointer, cgutils.voidptr_t), INT(0), INT(3), INT(1)])

    def spread(self, address: ir.Value, index: ir.Value) -> ir.Value:
        """A vector with the float at `index` in every lane."""
        return self.in_every_lane(self.load(address, FLOAT, index))

    def in_every_lane(self, value: ir.Value) -> ir.Value:
        in_first_lane = self.builder.insert_element(ir.VectorType(value.type, LANES)(None), value, INT(0))
        return self.builder.shuffle_vector(in_first_lane, in_first_lane, INTS(None))

    def total(self, vector: ir.Value) -> ir.Value:
        """The sum of the lanes."""
        while (half := vector.type.count // 2) > 0:
            lower = self._lanes(vector, vector, range(half))
            upper = self._lanes(vector, vector, range(half, 2 * half))
            vector = self.builder.fadd(lower, upper)
        return self.builder.extract_element(vector, INT(0))

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        product = self.builder.fmul(a, b, flags=["contract"])
        return self.builder.fadd(product, c, flags=["contract"])

    def look_up(self, table: Sequence[int], words: ir.Value) -> ir.Value:
        """Replaces each byte of `words`, which is under 16, with that entry of the table."""
        builder = self.builder
        width = BYTES_LOOKED_UP or len(table)
        places = builder.bitcast(words, ir.VectorType(BYTE, 4 * LANES))
        parts = [self._lanes(places, places, range(start, start + width)) for start in range(0, 4 * LANES, width)]
        parts = [self._look_up_part(table, part) for part in parts]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self._lanes(first, second, range(2 * first.type.count)) for first, second in pairs]
        return builder.bitcast(parts[0], INTS)

    def _look_up_part(self, table: Sequence[int], places: ir.Value) -> ir.Value:
        builder = self.builder
        vector = places.type
        entries = vector(list(table) * (vector.count // len(table)))
        if vector.count in LOOK_UPS:
            signature = ir.FunctionType(vector, [vector, vector])
            function = cgutils.get_or_insert_function(builder.module, signature, LOOK_UPS[vector.count])
            return builder.call(function, [entries, places])
        found = vector(None)
        for lane in map(INT, range(vector.count)):
            entry = builder.extract_element(entries, builder.extract_element(places, lane))
            found = builder.insert_element(found, entry, lane)
        return found

    def _lanes(self, first: ir.Value, second: ir.Value, chosen: range) -> ir.Value:
        """Some lanes of two vectors, which are counted as one."""
        return self.builder.shuffle_vector(first, second, ir.VectorType(INT, len(chosen))(list(chosen)))


def _shaped_like(bits: ir.Value, element: ir.Type) -> ir.Type:
    """The functions that widen 16-bit floats take one value's bits, or a vector."""
    return ir.VectorType(element, bits.type.count) if isinstance(bits.type, ir.VectorType) else element


def widen_bfloat16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """A bfloat16 is the upper half of a float32."""
    integer = _shaped_like(bits, INT)
    upper = builder.shl(builder.zext(bits, integer), integer(16))
    return builder.bitcast(upper, _shaped_like(bits, FLOAT))


def widen_float16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """A float16 has a sign, 5 bits of exponent biased by 15, and 10 of fraction. A float32 has 8, by 127, and 23."""
    single = _shaped_like(bits, FLOAT)
    if CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(bits, _shaped_like(bits, ir.HalfType())), single)

    integer = _shaped_like(bits, INT)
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
