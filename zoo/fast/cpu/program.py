"""Writes programs, and runs them on PyTorch's own OpenMP threads, so that no second pool competes with it."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .block_kernels import WIDE, product_kernel
from .dense_kernels import dense_kernel
from .instructions import WIDTH, Op, work
from .tiles import LAYOUTS

# An integer goes into the table as it is, None as 0, and anything else as its address.
Operand = int | float | Tensor | Sequence["Operand"] | None
FEWEST_FOR_WIDE = 3  # Fewer rows of x are faster one at a time than in the wide kernel.
# GOMP_parallel takes a function, its argument, the number of threads and flags.
START_TEAM = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


class OpenMP(NamedTuple):
    start_team: Callable[[int, int, int, int], None]
    # The team's threads call the functions at these addresses.
    get_thread: int
    get_threads: int
    barrier: int


@cache
def _openmp() -> OpenMP | None:
    """None if PyTorch was built without OpenMP."""
    library = ctypes.CDLL(torch._C.__file__)

    def address(name: str) -> int:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0

    try:
        return OpenMP(
            start_team=START_TEAM(address("GOMP_parallel")),
            get_thread=address("omp_get_thread_num"),
            get_threads=address("omp_get_num_threads"),
            barrier=address("GOMP_barrier"),
        )
    except AttributeError:  # ctypes raises this for a name that the library lacks.
        return None


class Program:
    """A table in the form that `instructions.py` reads."""

    def __init__(self) -> None:
        self._table = array("q")
        self._held: list[object] = []  # This keeps alive everything that the table points into.
        openmp = _openmp()
        functions = [openmp.get_thread, openmp.get_threads, openmp.barrier] if openmp else []
        self._add_row([0, *functions])

    def add(self, op: Op, *operands: Operand, wait: bool = True) -> None:
        """`wait=False` says that the next instruction does not read what this one writes."""
        self._add_row([op, wait, *map(self._integer, operands)])

    def product(
        self,
        kind: str,
        descriptor: Sequence[Operand],
        x: Tensor,
        y: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        wait: bool = True,
    ) -> None:
        """y [batch, rows] = x · Wᵀ + bias, and residual += y. All are contiguous float32."""
        *_tensors, rows, _columns = descriptor
        batch = len(x)
        width = WIDE if batch >= FEWEST_FOR_WIDE else 1
        kernel = product_kernel(kind, width) if kind in LAYOUTS else dense_kernel(kind)
        self.add(Op.KERNEL, kernel.address, descriptor, x, y, batch, rows, bias, residual, wait=wait)

    def run(self) -> None:
        table, _ = self._table.buffer_info()
        openmp = _openmp()
        if openmp:
            openmp.start_team(work.address, table, torch.get_num_threads(), 0)
        else:
            work.ctypes(table)

    def _add_row(self, integers: list[int]) -> None:
        self._table.extend(integers + [0] * (WIDTH - len(integers)))
        self._table[0] += 1  # The header starts with the number of rows.

    def _integer(self, operand: Operand) -> int:
        if operand is None:
            return 0
        if isinstance(operand, int):
            return operand
        if isinstance(operand, Tensor):
            # A parameter's data can be replaced, so the data is held and not the parameter.
            self._held.append(operand.detach())
            return operand.data_ptr()
        memory = array("f", [operand]) if isinstance(operand, float) else array("q", map(self._integer, operand))
        self._held.append(memory)
        address, _ = memory.buffer_info()
        return address
