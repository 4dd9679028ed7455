"""Runs the reference in another program's arithmetic, to measure how much of an error rounding explains."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dtypes import dtype_name, find_dtype
from refzoo.loaders.edits import is_exactly
from refzoo.ops import Attention
from refzoo.ops.blocks import FORMATS, PLAIN_TYPES, block_size
from refzoo.ops.errors import RefzooError
from refzoo.ops.norms import at_least_float32

from ..fast.matrices import VALUES_IN_A_PRODUCT
from ..fast.packed import Packed
from ..hooks import overriding

Multiply = Callable[[Tensor], Tensor]
Product = Callable[[str, Tensor, Multiply], Tensor]  # a linear layer's path, input and plain product, to its output


@dataclass(frozen=True)
class Arithmetic:
    name: str
    dtype: torch.dtype
    margin: float  # an error may be this many times the measured noise; both are squared
    ggml: bool = False  # each product's input is rounded to suit its weights' type
    half_attention: bool = False  # attention and convolutions pass through float16


ARITHMETICS = {
    "float32": Arithmetic("float32", torch.float32, 64),
    "float16": Arithmetic("float16", torch.float16, 16),
    "bfloat16": Arithmetic("bfloat16", torch.bfloat16, 16),
    "ggml": Arithmetic("ggml", torch.float32, 16, ggml=True, half_attention=True),
}
GGML_FLOAT32_CACHE = Arithmetic("ggml", torch.float32, 64, ggml=True)


def parse_arithmetic(name: object) -> Arithmetic:
    dtype = find_dtype(name)
    found = ARITHMETICS.get(dtype_name(dtype) if dtype else str(name).lower())
    if found is None:
        raise RefzooError(f"the arithmetic must be one of {', '.join(ARITHMETICS)}, not {name}")
    return found


def ggml_product(stored: Mapping[str, Stored], nudge: float = 1.0) -> Product:
    """As ggml's CPU backend multiplies: it first rounds the input to suit the weights. `nudge` tips the near ties."""

    def product(path: str, x: Tensor, multiply: Multiply) -> Tensor:
        weight = stored.get(f"{path}.weight")
        if weight is None or weight.kind in ("F32", "F64"):
            return multiply(x)
        if weight.kind in PLAIN_TYPES:
            return multiply(x.to(PLAIN_TYPES[weight.kind]).to(x.dtype))
        size = 256 if block_size(weight.kind)[0] == 256 else 32  # Q8_K, or else Q8_0
        blocks = x.float().unflatten(-1, (-1, size))
        top = blocks.abs().amax(-1, keepdim=True)
        scale = torch.where(top > 0, 127 / top, 1.0)
        codes, step = (blocks * scale * nudge).round(), 1 / scale if size == 256 else (top / 127 * nudge).half()
        rounded = codes.to(x.dtype) * step.to(x.dtype)
        y = multiply(rounded.flatten(-2))
        if weight.kind in ("Q4_1", "Q5_1"):  # their minimums meet each block's sum, which Q8_1 holds in float16
            sums = (codes.sum(-1, keepdim=True) * (top / 127 * nudge)).half()[..., 0]
            y = y - (sums - rounded.sum(-1)) @ _minimums(weight).to(x).T
        return y

    return product


def _minimums(weight: Stored) -> Tensor:
    minimums = FORMATS[weight.kind](weight.raw().view(-1, block_size(weight.kind)[1])).d_min
    assert minimums is not None
    return minimums.view(weight.shape[0], -1)[slice(None) if weight.row_order is None else weight.row_order]


@contextmanager
def computing(
    root: nn.Module, dtype: torch.dtype, product: Product | None = None, half_attention: bool = False
) -> Iterator[None]:
    """Inside the block, the modules compute in `dtype`.

    The plain layers listed here convert their matrices as they use them, so that no second copy of the model is
    made. Any other module, and so any subclass of these, runs as it is written, with its weights converted.
    """
    with ExitStack() as stack:
        for path, module in root.named_modules():
            forward: Callable[[Tensor], Tensor] | None = None
            if isinstance(module, nn.Linear) and is_exactly(module, nn.Linear):
                forward = partial(_linear, module, dtype, partial(product, path) if product else None)
            elif is_exactly(module, nn.Embedding):
                forward = partial(_look_up, module.forward, dtype)
            elif isinstance(module, nn.Conv1d | nn.Conv2d) and is_exactly(module, nn.Conv1d, nn.Conv2d):
                forward = partial(_convolve, module, dtype, torch.float16 if half_attention else dtype)
            elif half_attention and isinstance(module, Attention):
                stack.enter_context(overriding(module, "forward", partial(_attend_in_half, module.forward)))
            if forward:
                stack.enter_context(overriding(module, "forward", forward))
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if tensor.is_floating_point() and (not forward or name == "bias"):
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = tensor.data.to(dtype)
        yield


def _linear(
    module: nn.Linear, dtype: torch.dtype, product: Callable[[Tensor, Multiply], Tensor] | None, x: Tensor
) -> Tensor:
    wide = at_least_float32(dtype)  # Every backend sums in float32 or better.

    def multiply(x: Tensor) -> Tensor:
        y = torch.cat([F.linear(x.to(wide), piece.to(dtype).to(wide)) for piece in _pieces(module)], -1)
        return y if module.bias is None else y + module.bias

    return (product(x, multiply) if product else multiply(x)).to(dtype)


def _pieces(module: nn.Linear) -> Iterable[Tensor]:
    if isinstance(module, Packed):
        return (piece for _, piece in module.matrix.pieces(VALUES_IN_A_PRODUCT))
    return module.weight.split(max(1, VALUES_IN_A_PRODUCT // module.weight.shape[1]))


def _look_up(forward: Callable[[Tensor], Tensor], dtype: torch.dtype, ids: Tensor) -> Tensor:
    return forward(ids).to(dtype)


def _convolve(module: nn.Conv1d | nn.Conv2d, dtype: torch.dtype, operands: torch.dtype, x: Tensor) -> Tensor:
    wide = at_least_float32(dtype)
    bias = None if module.bias is None else module.bias.to(wide)
    return module._conv_forward(x.to(operands).to(wide), module.weight.to(operands).to(wide), bias).to(dtype)


def _attend_in_half(forward: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None) -> Tensor:
    return forward(q.half(), k.half(), v.half(), *masks).to(q.dtype)
