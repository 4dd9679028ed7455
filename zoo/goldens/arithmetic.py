"""Runs the reference in another program's arithmetic, to measure how much of an error rounding explains."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dtypes import dtype_name, find_dtype
from refzoo.loaders.edits import foreign_code, is_exactly
from refzoo.models.classifier import Score
from refzoo.ops import Attention, CausalConvolution
from refzoo.ops.blocks import FORMATS, PLAIN_TYPES, block_size
from refzoo.ops.errors import RefzooError
from refzoo.ops.norms import at_least_float32
from refzoo.ops.placement import QUERIES_AT_ONCE
from refzoo.ops.watching import is_watched

from ..fast.matrices import VALUES_IN_A_PRODUCT
from ..fast.packed import Packed
from ..hooks import overriding

Multiply = Callable[[Tensor], Tensor]
Product = Callable[[str, Tensor, Multiply], Tensor]  # from a linear layer's path, input and plain product, its output
PLAIN_LAYERS = (nn.Linear, Score, nn.Embedding, nn.Conv1d, nn.Conv2d)
NEVER_ROUNDED = (CausalConvolution,)  # ggml runs these in float32, whatever the file's type.
# ggml rounds a product's input to blocks of Q8_K where the weights have blocks of that size, and else to Q8_0 or Q8_1.
Q8_K_SIZE = 256
Q8_0_SIZE = 32
Q8_TOP = 127
WITH_MINIMUMS = ("Q4_1", "Q5_1")


@dataclass(frozen=True)
class Arithmetic:
    name: str
    dtype: torch.dtype
    margin: float  # An error may be this many times the measured noise. Both are squared.
    ggml: bool = False  # Each product's input is rounded to suit its weights' type.
    half_attention: bool = False  # Attention and convolutions pass through float16.


FLOAT32 = Arithmetic(dtype_name(torch.float32), torch.float32, 64)
FLOAT16 = Arithmetic(dtype_name(torch.float16), torch.float16, 16)
BFLOAT16 = Arithmetic(dtype_name(torch.bfloat16), torch.bfloat16, 16)
GGML = Arithmetic("ggml", torch.float32, 16, ggml=True, half_attention=True)
GGML_FLOAT32_CACHE = Arithmetic("ggml", torch.float32, 64, ggml=True)
ARITHMETICS = {arithmetic.name: arithmetic for arithmetic in (FLOAT32, FLOAT16, BFLOAT16, GGML)}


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


def unrounded_modules(
    root: nn.Module, stored: Mapping[str, Stored], only_add_matrices: Collection[type[nn.Module]]
) -> dict[str, str]:
    """The modules with matrices that a `Product` does not reach, by path, each with what it runs."""
    foreign = foreign_code(root, frozenset((*PLAIN_LAYERS, *NEVER_ROUNDED, *only_add_matrices)))
    return {
        path: what
        for path, what in foreign.items()
        if _has_matrix(root.get_submodule(path), stored.get(f"{path}.weight"))
    }


def _has_matrix(module: nn.Module, stored_weight: Stored | None) -> bool:
    """The stored weight tells of a module that holds its matrix in another way, such as packed or in a child."""
    if stored_weight is not None and len(stored_weight.shape) > 1:
        return True
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


@contextmanager
def computing(
    root: nn.Module, dtype: torch.dtype, product: Product | None = None, half_attention: bool = False
) -> Iterator[None]:
    """Inside the block, the modules compute in `dtype`.

    The `PLAIN_LAYERS` convert their matrices as they use them, so that no second copy of the model is made. Any other
    module, and so any subclass of these, runs as it is written, with its weights converted.
    """
    with ExitStack() as stack:
        stack.enter_context(attending_in_parts(root))
        for path, module in root.named_modules():
            own_product = partial(product, path) if product else None
            forward = _converting_forward(module, dtype, own_product, half_attention)
            if forward:
                stack.enter_context(overriding(module, "forward", forward))
            elif half_attention and isinstance(module, Attention):
                stack.enter_context(overriding(module, "forward", partial(_attend_in_half, module.forward)))
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                is_converted_in_use = forward is not None and name != "bias"
                if tensor.is_floating_point() and not is_converted_in_use:
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = tensor.data.to(dtype)
        yield


def _converting_forward(
    module: nn.Module, dtype: torch.dtype, product: Callable[[Tensor, Multiply], Tensor] | None, half_operands: bool
) -> Callable[[Tensor], Tensor] | None:
    if not is_exactly(module, *PLAIN_LAYERS):
        return None
    if isinstance(module, nn.Linear):
        return partial(_linear, module, dtype, product)
    if isinstance(module, nn.Conv1d | nn.Conv2d):
        return partial(_convolve, module, dtype, torch.float16 if half_operands else dtype)
    return partial(_look_up, module.forward, dtype)


def _linear(
    module: nn.Linear, dtype: torch.dtype, product: Callable[[Tensor, Multiply], Tensor] | None, x: Tensor
) -> Tensor:
    wide = at_least_float32(dtype)  # Every backend sums in float32 or better.

    def multiply(x: Tensor) -> Tensor:
        parts = [F.linear(x.to(wide), piece.to(dtype).to(wide)) for piece in _pieces(module)]
        y = torch.cat(parts, -1)
        return y if module.bias is None else y + module.bias

    y = product(x, multiply) if product else multiply(x)
    return y.to(dtype)


def _pieces(module: nn.Linear) -> Iterable[Tensor]:
    if isinstance(module, Packed):
        return (piece for _, piece in module.matrix.pieces(VALUES_IN_A_PRODUCT))
    rows_in_a_piece = max(1, VALUES_IN_A_PRODUCT // module.weight.shape[1])
    return module.weight.split(rows_in_a_piece)


def _look_up(forward: Callable[[Tensor], Tensor], dtype: torch.dtype, ids: Tensor) -> Tensor:
    return forward(ids).to(dtype)


def _convolve(module: nn.Conv1d | nn.Conv2d, dtype: torch.dtype, operands: torch.dtype, x: Tensor) -> Tensor:
    wide = at_least_float32(dtype)
    weight = module.weight.to(operands).to(wide)
    bias = None if module.bias is None else module.bias.to(wide)
    return module._conv_forward(x.to(operands).to(wide), weight, bias).to(dtype)


def _attend_in_half(forward: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None) -> Tensor:
    return forward(q.half(), k.half(), v.half(), *masks).to(q.dtype)


@contextmanager
def attending_in_parts(root: nn.Module) -> Iterator[None]:
    """A watched attention gets a long pass whole. Inside the block it still takes the queries a part at a time."""
    with ExitStack() as stack:
        for module in root.modules():
            if isinstance(module, Attention) and is_exactly(module, Attention):
                stack.enter_context(overriding(module, "forward", partial(_attend_in_parts, module)))
        yield


def _attend_in_parts(
    module: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """PyTorch would turn the whole mask into floats, which takes up to eight times its memory."""
    queries = q.shape[1]
    if queries <= QUERIES_AT_ONCE or mask is None or bias is not None or is_watched([module.probs]):
        return Attention.forward(module, q, k, v, mask, bias)
    q_parts = q.split(QUERIES_AT_ONCE, 1)
    mask_parts = mask.expand(-1, queries, -1).split(QUERIES_AT_ONCE, 1)
    parts = [Attention.forward(module, part, k, v, seen) for part, seen in zip(q_parts, mask_parts, strict=True)]
    return torch.cat(parts, 1)
