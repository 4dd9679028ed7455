"""How ggml's CPU backend multiplies by a matrix: it first rounds the input to suit the weights' type."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from refzoo.loaders.containers.stored import Stored
from refzoo.ops.blocks import FORMATS, PLAIN_TYPES, block_size

Multiply = Callable[[Tensor], Tensor]
Product = Callable[[str, Tensor, Multiply], Tensor]  # from a linear layer's path, input and plain product, its output
# ggml rounds a product's input to blocks of Q8_K where the weights have blocks of that size, and else to Q8_0 or Q8_1.
Q8_K_SIZE = 256
Q8_0_SIZE = 32
Q8_TOP = 127
WITH_MINIMUMS = ("Q4_1", "Q5_1")


def ggml_product(stored: Mapping[str, Stored], nudge: float = 1.0) -> Product:
    """`nudge` tips the near ties."""

    def product(path: str, x: Tensor, multiply: Multiply) -> Tensor:
        weight = stored.get(f"{path}.weight")
        if weight is None:
            return multiply(x)
        if weight.kind not in PLAIN_TYPES:
            return _product_in_file_order(weight, x, multiply, nudge)
        dtype = PLAIN_TYPES[weight.kind]
        if dtype in (torch.float32, torch.float64):
            return multiply(x)
        return multiply(x.to(dtype).to(x.dtype))

    return product


def _product_in_file_order(weight: Stored, x: Tensor, multiply: Multiply, nudge: float) -> Tensor:
    """The blocks run along the file's columns, which may lie in another order than ours."""
    if weight.column_order is None:
        return _block_product(weight, x, multiply, nudge)
    order = weight.column_order.to(x.device)
    return _block_product(weight, x[..., order.argsort()], lambda rounded: multiply(rounded[..., order]), nudge)


def _block_product(weight: Stored, x: Tensor, multiply: Multiply, nudge: float) -> Tensor:
    values_in_block, _ = block_size(weight.kind)
    is_q8_k = values_in_block == Q8_K_SIZE
    blocks = x.float().unflatten(-1, (-1, Q8_K_SIZE if is_q8_k else Q8_0_SIZE))
    top = blocks.abs().amax(-1, keepdim=True)
    scale = torch.where(top > 0, Q8_TOP / top, 1.0)
    codes = (blocks * scale * nudge).round()
    unrounded_step = top / Q8_TOP * nudge
    step = 1 / scale if is_q8_k else unrounded_step.half()
    rounded = codes.to(x.dtype) * step.to(x.dtype)
    y = multiply(rounded.flatten(-2))
    if weight.kind not in WITH_MINIMUMS:
        return y
    # Each block's minimum meets the sum of the input's block, and Q8_1 holds that sum in float16.
    sums = (codes.sum(-1, keepdim=True) * unrounded_step).half()[..., 0]
    return y - (sums - rounded.sum(-1)) @ _minimums(weight).to(x).T


def _minimums(weight: Stored) -> Tensor:
    """[rows, blocks in a row]."""
    _, block_bytes = block_size(weight.kind)
    minimums = FORMATS[weight.kind](weight.raw().view(-1, block_bytes)).d_min
    assert minimums is not None
    by_row = minimums.view(weight.shape[0], -1)
    return by_row if weight.row_order is None else by_row[weight.row_order]
