"""How two runtimes round a matrix product.

ggml's CPU backend rounds the input to suit the weights' type. ONNX Runtime's dynamic int8 quantisation has signed
weights and unsigned inputs.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.loaders.containers.stored import Stored
from refzoo.ops.blocks import FORMATS, PLAIN_TYPES, block_size

TINY = torch.finfo(torch.float32).tiny  # This stands in for the step of a tensor of zeros.
TOP_CODE = 127
PAIR_LIMIT = 2**15 - 1
CLIPPED_ROWS = 64  # Clipping is slow to imitate, and these first positions show its size.
Multiply = Callable[[Tensor], Tensor]
Product = Callable[[str, Tensor, Multiply], Tensor]  # from a linear layer's path, input and plain product, its output
# ggml rounds a product's input to blocks of Q8_K where the weights have blocks of that size, and else to Q8_0 or Q8_1.
Q8_K_SIZE = 256
Q8_0_SIZE = 32
WITH_MINIMUMS = ("Q4_1", "Q5_1")


def as_uint8(values: Tensor, whole: Tensor) -> Tensor:
    """Rounds to 256 levels that span 0 and all of `whole`."""
    step = _unsigned_step(whole)
    return (values / step).round() * step


def int8_product(x: Tensor, weight: Tensor) -> Tensor:
    """It has the worst of both usual schemes: the rounding of one scale a matrix, and the clipping of one a row."""
    step = (weight.abs().max() / TOP_CODE).clamp(min=TINY)
    return F.linear(as_uint8(x, x), (weight / step).round() * step) - _clipped(x, weight)


def _unsigned_step(values: Tensor) -> Tensor:
    least, most = values.aminmax()
    return ((most.clamp(min=0) - least.clamp(max=0)) / 255).clamp(min=TINY)


def _clipped(x: Tensor, weight: Tensor) -> Tensor:
    """What is lost on an x86 CPU without VNNI, which adds each two neighbouring products in 16 bits."""
    x_step = _unsigned_step(x)
    steps = (weight.abs().amax(1, keepdim=True) / TOP_CODE).clamp(min=TINY)
    x_pairs = _in_pairs(((x - x.min().clamp(max=0)) / x_step).round()).flatten(0, -3)
    pairs = _in_pairs((weight / steps).round())
    rows, places = (pairs.sum(-1).abs() * 255 > PAIR_LIMIT).nonzero().T
    sums = (x_pairs[:CLIPPED_ROWS, places] * pairs[rows, places]).sum(-1)
    lost = x.new_zeros(len(x_pairs), len(weight))
    lost[:CLIPPED_ROWS].index_add_(1, rows, sums - sums.clamp(-PAIR_LIMIT, PAIR_LIMIT))
    return (lost * x_step * steps.T).view(*x.shape[:-1], -1)


def _in_pairs(codes: Tensor) -> Tensor:
    return F.pad(codes, (0, codes.shape[-1] % 2)).unflatten(-1, (-1, 2))


def ggml_product(stored: Mapping[str, Stored], nudge: float = 1.0) -> Product:
    """`nudge` scales each input by a hair, so that values halfway between two codes round the other way."""

    def product(path: str, x: Tensor, multiply: Multiply) -> Tensor:
        weight = stored.get(f"{path}.weight")
        if weight is None:
            return multiply(x)
        if weight.kind in PLAIN_TYPES:
            dtype = PLAIN_TYPES[weight.kind]
            return multiply(x if dtype in (torch.float32, torch.float64) else x.to(dtype).to(x.dtype))
        if weight.column_order is None:
            return _block_product(weight, x, multiply, nudge)
        # The blocks run along the file's columns, which are in another order than ours.
        order = weight.column_order.to(x.device)
        return _block_product(weight, x[..., order.argsort()], lambda rounded: multiply(rounded[..., order]), nudge)

    return product


def _block_product(weight: Stored, x: Tensor, multiply: Multiply, nudge: float) -> Tensor:
    values_in_block, _ = block_size(weight.kind)
    is_q8_k = values_in_block == Q8_K_SIZE
    blocks = x.float().unflatten(-1, (-1, Q8_K_SIZE if is_q8_k else Q8_0_SIZE))
    top = blocks.abs().amax(-1, keepdim=True)
    scale = torch.where(top > 0, TOP_CODE / top, 1.0)
    codes = (blocks * scale * nudge).round()
    unrounded_step = top / TOP_CODE * nudge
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
