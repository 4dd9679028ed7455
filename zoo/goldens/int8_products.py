"""The errors of dynamic int8 quantisation, as ONNX Runtime has it: signed weights, and inputs that are unsigned."""

import torch
from torch import Tensor
from torch.nn import functional as F

TINY = torch.finfo(torch.float32).tiny  # This stands in for the step of a tensor of zeros.
TOP_CODE = 127
PAIR_LIMIT = 2**15 - 1
CLIPPED_ROWS = 64  # Clipping is slow to imitate, and these first positions show its size.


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
