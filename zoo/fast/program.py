"""Writes programs, and runs them on PyTorch's own OpenMP threads, so that no second pool competes with it."""

import ctypes
from array import array
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .block_kernels import WIDE, product_kernel
from .dense_kernels import dense_kernel
from .instructions import WIDTH, Op, work
from .tiles import LAYOUTS


@cache
def _openmp() -> tuple[Any, list[int]]:
    """The function that starts a team, and those that its threads call. Without OpenMP, one thread does it all."""
    library = ctypes.CDLL(torch._C.__file__)
    names = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
    if not all(hasattr(library, name) for name in ("GOMP_parallel", *names)):
        return lambda function, program, *_: work.ctypes(program), [0, 0, 0]
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(
        ("GOMP_parallel", library)
    )
    return start, [ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in names]


class Program:
    def __init__(self) -> None:
        self._table = array("q", [1, *_openmp()[1], *[0] * (WIDTH - 4)])
        self._held: list[object] = []  # everything that the table points into

    def add(self, op: Op, *operands: Any, wait: bool = True) -> None:
        """`wait=False` says that the next instruction does not read what this one writes."""
        self._table.extend([op, wait, *map(self._integer, operands), *[0] * (WIDTH - 2 - len(operands))])
        self._table[0] += 1

    def _integer(self, operand: Any) -> int:
        if operand is None or isinstance(operand, int):
            return operand or 0
        if isinstance(operand, Tensor):
            self._held.append(operand.detach())  # a parameter's data can be replaced
            return operand.data_ptr()
        self._held.append(
            memory := array("f", [operand]) if isinstance(operand, float) else array("q", map(self._integer, operand))
        )
        return memory.buffer_info()[0]

    def product(
        self,
        kind: str,
        descriptor: list[Any],
        x: Tensor,
        y: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        wait: bool = True,
    ) -> None:
        """y [batch, rows] = x · Wᵀ + bias, and residual += y. All are contiguous float32."""
        kernel = product_kernel(kind, 1 if len(x) < 3 else WIDE) if kind in LAYOUTS else dense_kernel(kind)
        self.add(Op.KERNEL, kernel.address, descriptor, x, y, len(x), descriptor[3], bias, residual, wait=wait)

    def run(self) -> None:
        _openmp()[0](work.address, self._table.buffer_info()[0], torch.get_num_threads(), 0)
