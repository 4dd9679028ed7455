"""The two Triton kernels, a product and an unpacking, as the PyTorch operators `torch.ops.refzoo`."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from refzoo.ops.blocks import block_size

from .formats import GROUP, READERS

# A tile gives each of a program's 128 threads one group.
ROWS = constexpr(4)
GROUPS = constexpr(32)
OPTIONS = {"enable_fp_fusion": True}  # Triton's default differs between its versions.


@triton.jit
def tile_rows(rows: tensor) -> tensor:
    """This program's rows [ROWS]. Past the matrix's end they repeat its last, whose result is then stored again."""
    return tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1).to(tl.int64)


@triton.jit
def tile_columns(first_group: tensor) -> tensor:
    """[1, GROUPS, GROUP]."""
    return (first_group + tl.arange(0, GROUPS))[None, :, None] * GROUP + tl.arange(0, GROUP)[None, None, :]


@triton.jit
def tile_weights(
    blocks: tensor,
    row: tensor,
    first_group: tensor,
    read: constexpr,
    columns: constexpr,
    block_values: constexpr,
    block_bytes: constexpr,
) -> tensor:
    """Float32 [ROWS, GROUPS, GROUP]. Past a row's end it repeats the last group, so that no load needs a mask."""
    in_row = tl.minimum(first_group + tl.arange(0, GROUPS), columns // GROUP - 1)[None, :, None]
    in_a_block = block_values // GROUP
    block = blocks + (row[:, None, None] * (columns // block_values) + in_row // in_a_block) * block_bytes
    group = in_row % in_a_block
    return read(block, group, group * GROUP + tl.arange(0, GROUP)[None, None, :])


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    blocks: tensor,
    x: tensor,
    y: tensor,
    rows: tensor,
    read: constexpr,
    columns: constexpr,
    block_values: constexpr,
    block_bytes: constexpr,
) -> None:
    """A program gives ROWS values of one row of y = x · Wᵀ, summed in float32."""
    row = tile_rows(rows)
    item = tl.program_id(1)
    sums = tl.zeros((ROWS, GROUPS, GROUP), tl.float32)
    for first_group in range(0, columns // GROUP, GROUPS):
        column = tile_columns(first_group)
        given = tl.load(x + item * columns + column, mask=column < columns, other=0.0).to(tl.float32)
        sums += given * tile_weights(blocks, row, first_group, read, columns, block_values, block_bytes)
    tl.store(y + item * rows + row, tl.sum(tl.sum(sums, 2), 1).to(y.dtype.element_ty))


@triton.jit(do_not_specialize=["rows"])
def unpacking_kernel(
    blocks: tensor,
    out: tensor,
    rows: tensor,
    read: constexpr,
    columns: constexpr,
    block_values: constexpr,
    block_bytes: constexpr,
) -> None:
    """A program writes one tile."""
    row = tile_rows(rows)
    first_group = tl.program_id(1) * GROUPS
    column = tile_columns(first_group)
    weights = tile_weights(blocks, row, first_group, read, columns, block_values, block_bytes)
    tl.store(out + row[:, None, None] * columns + column, weights, mask=column < columns)


def constants(kind: str, columns: int) -> dict[str, object]:
    """What a kernel is compiled for. A 16-bit type counts as one with a group to a block."""
    values, nbytes = block_size(kind)
    block_values = max(values, GROUP.value)
    return {
        "read": READERS[kind],
        "columns": columns,
        "block_values": block_values,
        "block_bytes": nbytes * block_values // values,
    }


def _product(blocks: Tensor, x: Tensor, kind: str) -> Tensor:
    """The file's bytes [rows, n] and x [batch, columns], both contiguous, to [batch, rows] in x's dtype."""
    rows = len(blocks)
    y = x.new_empty(len(x), rows)
    grid = (triton.cdiv(rows, ROWS.value), len(x))
    with torch.cuda.device_of(blocks):
        product_kernel[grid](blocks, x, y, rows, **constants(kind, x.shape[1]), **OPTIONS)
    return y


def _unpack(blocks: Tensor, columns: int, kind: str) -> Tensor:
    """The file's bytes [rows, n], contiguous, to float32 [rows, columns]."""
    rows = len(blocks)
    out = blocks.new_empty(rows, columns, dtype=torch.float32)
    grid = (triton.cdiv(rows, ROWS.value), triton.cdiv(columns, GROUPS.value * GROUP.value))
    with torch.cuda.device_of(blocks):
        unpacking_kernel[grid](blocks, out, rows, **constants(kind, columns), **OPTIONS)
    return out


# As operators, the kernels show in PyTorch's profiler and to whatever else watches its dispatcher.
OPERATORS = torch.library.Library("refzoo", "DEF")
OPERATORS.define("packed_product(Tensor blocks, Tensor x, str kind) -> Tensor")
OPERATORS.define("unpack(Tensor blocks, int columns, str kind) -> Tensor")
OPERATORS.impl("packed_product", _product, "CompositeExplicitAutograd")
OPERATORS.impl("unpack", _unpack, "CompositeExplicitAutograd")
