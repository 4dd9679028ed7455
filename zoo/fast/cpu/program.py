"""Writes programs, and runs them on PyTorch's own OpenMP threads, so that no second pool competes with it."""

import ctypes
import warnings
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from numba import types
from torch import Tensor

from . import instructions
from .block_kernels import row_kernel, unpacking_kernel
from .compiling import c_function
from .dense_kernels import dense_kernel
from .panel_kernel import panel_kernel
from .pointers import INTEGER_BYTES, call, read_integers
from .tiles import LAYOUTS

# An integer goes into the table as it is, None as 0, and anything else as its address.
Operand = int | float | Tensor | Sequence["Operand"] | None
# An instruction takes the address of its operands, its thread, and how many threads there are.
Instruction = Callable[[int, int, int], None]
WIDTH = 16  # A row of the table has this many integers: the instruction, whether to wait after it, and its operands.
FEWEST_FOR_A_PANEL = 3  # For fewer rows of x, unpacking the codes for each takes fewer instructions.
# GOMP_parallel takes a function, its argument, the number of threads and flags.
START_TEAM = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


@cache
def _openmp() -> tuple[Callable[..., None] | None, list[int]]:
    """The function that starts a team, and the addresses of those that its threads call. Windows has neither."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
        start_team, *others = (ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names)
    except (OSError, AttributeError):  # ctypes raises the second for a name that the library lacks.
        warnings.warn("PyTorch's OpenMP cannot be reached, so the kernels have one thread", stacklevel=2)
        return None, []
    return START_TEAM(start_team), others


def _walk(table: int) -> None:
    """The table's first row is a header: the number of rows, and three of OpenMP's functions, or zeros without it."""
    rows, get_thread, get_threads, barrier = read_integers(table, 4)
    thread = call(get_thread, ()) if get_thread else 0
    threads = call(get_threads, ()) if get_threads else 1
    for index in range(1, rows):
        row = table + INTEGER_BYTES * WIDTH * index
        instruction, wait = read_integers(row, 2)
        call(instruction, (row + INTEGER_BYTES * 2, thread, threads))
        if wait and threads > 1:
            call(barrier, ())


@cache
def walker() -> Any:
    return c_function(_walk, types.void(types.int64))


@cache
def compiled(instruction: Instruction) -> Any:
    return c_function(instruction, types.void(types.int64, types.int64, types.int64), reorder_sums=True)


class Program:
    """A table of instructions, each a row of integers, most of them addresses."""

    def __init__(self) -> None:
        self._table = array("q")
        self._walker = walker()
        self._held: list[object] = []  # This keeps alive everything that the table points into.
        self._start_team, functions = _openmp()
        self._add_row([0, *functions])

    def add(self, instruction: Instruction, *operands: Operand, wait: bool = True) -> None:
        """`wait=False` says that the next instruction does not read what this one writes."""
        self._add_row([compiled(instruction).address, wait, *map(self._integer, operands)])

    def product(
        self,
        kind: str,
        descriptor: Sequence[Operand],
        x: Tensor,
        y: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        wait: bool = True,
        streams: int = 1,
    ) -> None:
        """y [batch, rows] = x · Wᵀ + bias, and residual += y. All are contiguous float32.

        `streams` is how many tiles one row of x meets at once. `races.py` finds the fastest number.
        """
        *_tensors, rows, _columns = descriptor
        batch = len(x)
        if kind not in LAYOUTS:
            kernel = dense_kernel(kind)
        elif batch < FEWEST_FOR_A_PANEL:
            kernel = row_kernel(kind, streams)
        else:
            kernel = panel_kernel()
            descriptor = (*descriptor, unpacking_kernel(kind).address)
        self.add(instructions.kernel, kernel.address, descriptor, x, y, batch, rows, bias, residual, wait=wait)

    def run(self) -> None:
        table, _ = self._table.buffer_info()
        if self._start_team:
            self._start_team(self._walker.address, table, torch.get_num_threads(), 0)
        else:
            self._walker.ctypes(table)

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
