"""How numba compiles the kernels, and what the processor that it compiles for can do."""

import ctypes
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core.registry import cpu_target

from refzoo.loaders.progress import say
from refzoo.ops.errors import require

SUMS = {"reassoc", "contract"}  # A sum may be reordered, but NaN and infinity keep their meaning.
# A helper of the kernels. It is compiled as a part of each that calls it.
helper = numba.njit(error_model="numpy", fastmath=SUMS)


@cache
def _announce() -> None:
    say("Compiling the kernels that this model needs. They are kept for the next run.")


def c_function(function: Callable[..., int | None], signature: Any, reorder_sums: bool = False) -> Any:
    """Compiles `function`, or takes it from numba's cache on disk.

    The cache watches only the file that defines `function`. Touch that file after changing code that it calls.
    """
    require(not numba.config.DISABLE_JIT, "the packed and fused kernels must be compiled; unset NUMBA_DISABLE_JIT")
    options = {"error_model": "numpy", "fastmath": SUMS if reorder_sums else False}
    try:
        compiled = numba.cfunc(signature, cache=True, **options)(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # No folder can be written, the disk is full, or the cache is damaged. Each run then compiles for itself.
        compiled = numba.cfunc(signature, cache=False, **options)(function)
    if not compiled.cache_hits:
        _announce()
    return compiled


def emitted_function(emit: Callable[[ir.IRBuilder], None], operands: int) -> Callable[..., None]:
    """Compiles what `emit` writes, as a function of 64-bit integers that runs without Python's lock.

    For a small function this is ten times as fast as numba's cache, whose first use imports most of numba.
    """
    triple, name, features = target()
    module = ir.Module()
    module.triple = triple
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * operands), "emitted")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder)
    builder.ret_void()
    machine = binding.Target.from_triple(triple).create_target_machine(name, features, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    compiled = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * operands)(engine.get_function_address(function.name))
    vars(compiled)["engine"] = engine  # The machine code lives as long as its engine.
    return compiled


def target() -> tuple[str, str, str]:
    """The system, the processor and the features that numba compiles for."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def _assembly(function: str) -> str:
    """What LLVM makes of `function` for numba's target.

    The target's list of features would not tell as much. The NUMBA_CPU variables change it, the processor's name
    implies more features, and turning one off also turns off those that build on it.
    """
    triple, name, features = target()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=name, features=features)
    return machine.emit_assembly(binding.parse_assembly(function))


_WIDEN_HALF = "define float @probe(half %x) { %y = fpext half %x to float  ret float %y }"
_ADD_VECTORS = "define <16 x float> @probe(<16 x float> %x) { %y = fadd <16 x float> %x, %x  ret <16 x float> %y }"
_ADD_BYTES = "define <64 x i8> @probe(<64 x i8> %x) { %y = add <64 x i8> %x, %x  ret <64 x i8> %y }"

# Without an instruction for it, LLVM calls a routine by one of these names. numba links neither, so the call crashes.
CONVERTS_HALVES = not any(routine in _assembly(_WIDEN_HALF) for routine in ("__extendhfsf2", "__gnu_h2f_ieee"))
HAS_AVX512 = "zmm" in _assembly(_ADD_VECTORS)
# x86 has an instruction that looks up this many bytes at once in a table of sixteen. It is 0 without AVX2.
BYTES_LOOKED_UP = 64 if "zmm" in _assembly(_ADD_BYTES) else 32 if "ymm" in _assembly(_ADD_BYTES) else 0
