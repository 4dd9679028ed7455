"""How numba compiles the kernels, and what the processor that it compiles for can do."""

import pickle
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding
from numba.core.registry import cpu_target

from refzoo.ops.errors import require

SUMS = {"reassoc", "contract"}  # A sum may be reordered, but NaN and infinity keep their meaning.


def c_function(function: Callable[..., int | None], signature: Any, reorder_sums: bool = False) -> Any:
    """Compiles `function`, or takes it from numba's cache on disk.

    The cache watches only the file that defines `function`. Touch that file after changing code that it calls.
    """
    require(not numba.config.DISABLE_JIT, "the packed and fused kernels must be compiled; unset NUMBA_DISABLE_JIT")
    options = {"error_model": "numpy", "fastmath": SUMS if reorder_sums else False}
    try:
        return numba.cfunc(signature, cache=True, **options)(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # No folder can be written, the disk is full, or the cache is damaged. Each run then compiles for itself.
        return numba.cfunc(signature, cache=False, **options)(function)


def _assembly(function: str) -> str:
    """What LLVM makes of `function` for numba's target.

    The target's list of features would not tell as much. The NUMBA_CPU variables change it, the processor's name
    implies more features, and turning one off also turns off those that build on it.
    """
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=name, features=features)
    return machine.emit_assembly(binding.parse_assembly(function))


_WIDEN_HALF = "define float @probe(half %x) { %y = fpext half %x to float  ret float %y }"
_ADD_VECTORS = "define <16 x float> @probe(<16 x float> %x) { %y = fadd <16 x float> %x, %x  ret <16 x float> %y }"

# Without an instruction for it, LLVM calls a routine by one of these names. numba links neither, so the call crashes.
CONVERTS_HALVES = not any(routine in _assembly(_WIDEN_HALF) for routine in ("__extendhfsf2", "__gnu_h2f_ieee"))
HAS_AVX512 = "zmm" in _assembly(_ADD_VECTORS)
