"""Runs the reference in another program's arithmetic, to measure how much of an error rounding explains."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.fast.matrices import VALUES_IN_A_PRODUCT
from refzoo.fast.packed import Packed
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.edits import foreign_code, is_exactly
from refzoo.models.classifier import Score
from refzoo.ops import Attention, CausalConvolution
from refzoo.ops.norms import at_least_float32
from refzoo.ops.placement import QUERIES_AT_ONCE
from refzoo.ops.watching import is_watched
from refzoo.watching import overriding

from .arithmetic import FLOAT16, Arithmetic
from .measures import one_rounding
from .products import Multiply, Product, as_uint8, int8_product

PLAIN_LAYERS = (nn.Linear, Score, nn.Embedding, nn.Conv1d, nn.Conv2d)
NEVER_ROUNDED = (CausalConvolution,)  # ggml runs these in float32, whatever the file's type.


def unrounded_modules(
    root: nn.Module, stored: Mapping[str, Stored], only_add_matrices: Collection[type[nn.Module]]
) -> dict[str, str]:
    """The modules with matrices that a `Product` does not reach, by path, each with what it runs."""
    foreign = foreign_code(root, frozenset((*PLAIN_LAYERS, *NEVER_ROUNDED, *only_add_matrices)))
    return {path: what for path, what in foreign.items() if _has_matrix(root, path, stored)}


def _has_matrix(root: nn.Module, path: str, stored: Mapping[str, Stored]) -> bool:
    """The stored weight tells of a module that holds its matrix in another way, such as packed or in a child."""
    weight = stored.get(f"{path}.weight")
    if weight is not None and len(weight.shape) > 1:
        return True
    return any(parameter.ndim > 1 for parameter in root.get_submodule(path).parameters(recurse=False))


@contextmanager
def computing(root: nn.Module, arithmetic: Arithmetic, product: Product | None = None) -> Iterator[None]:
    """Inside the block, the modules compute in that arithmetic.

    The `PLAIN_LAYERS` convert their matrices as they use them, so that no second copy of the model is made. Any other
    module, and so any subclass of these, runs as it is written, with its weights converted.
    """
    with ExitStack() as stack:
        stack.enter_context(attending_in_parts(root))
        for path, module in root.named_modules():
            own_product = partial(product, path) if product else None
            forward = _converting_forward(module, arithmetic, own_product)
            if forward:
                stack.enter_context(overriding(module, "forward", forward))
            elif isinstance(module, Attention) and (arithmetic.half_attention or arithmetic.cache):
                stack.enter_context(overriding(module, "forward", partial(_attend, module.forward, arithmetic)))
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                is_converted_in_use = forward is not None and name != "bias"
                if tensor.is_floating_point() and not is_converted_in_use:
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = tensor.data.to(arithmetic.dtype)
        yield


def _converting_forward(
    module: nn.Module, arithmetic: Arithmetic, product: Callable[[Tensor, Multiply], Tensor] | None
) -> Callable[[Tensor], Tensor] | None:
    if not is_exactly(module, *PLAIN_LAYERS):
        return None
    if isinstance(module, nn.Linear):
        return partial(_linear, module, arithmetic, product)
    if isinstance(module, nn.Conv1d | nn.Conv2d):
        operands = torch.float16 if arithmetic.half_attention else arithmetic.dtype
        return partial(_convolve, module, arithmetic.dtype, operands)
    return partial(_look_up, module, module.forward, arithmetic)


def _linear(
    module: nn.Linear, arithmetic: Arithmetic, product: Callable[[Tensor, Multiply], Tensor] | None, x: Tensor
) -> Tensor:
    dtype = arithmetic.dtype
    wide = at_least_float32(dtype)  # Every backend sums in float32 or better.

    def multiply(x: Tensor) -> Tensor:
        linear = int8_product if arithmetic.int8 else F.linear
        y = torch.cat([linear(x.to(wide), piece.to(dtype).to(wide)) for piece in _pieces(module)], -1)
        return y if module.bias is None else y + module.bias

    y = product(x, multiply) if product else multiply(x)
    return y.to(dtype)


def _pieces(module: nn.Linear) -> Iterable[Tensor]:
    if isinstance(module, Packed):
        return (piece for _, piece in module.matrix.pieces(VALUES_IN_A_PRODUCT))
    rows_in_a_piece = max(1, VALUES_IN_A_PRODUCT // module.weight.shape[1])
    return module.weight.split(rows_in_a_piece)


def _look_up(module: nn.Module, forward: Callable[[Tensor], Tensor], arithmetic: Arithmetic, ids: Tensor) -> Tensor:
    rows = forward(ids)
    if arithmetic.int8:
        table = rows if isinstance(module, Packed) else cast(nn.Embedding, module).weight
        rows = as_uint8(rows, table)
    return rows.to(arithmetic.dtype)


def _convolve(module: nn.Conv1d | nn.Conv2d, dtype: torch.dtype, operands: torch.dtype, x: Tensor) -> Tensor:
    wide = at_least_float32(dtype)
    weight = module.weight.to(operands).to(wide)
    bias = None if module.bias is None else module.bias.to(wide)
    return module._conv_forward(x.to(operands).to(wide), weight, bias).to(dtype)


def _attend(
    forward: Callable[..., Tensor], arithmetic: Arithmetic, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None
) -> Tensor:
    if arithmetic.cache:
        k, v = arithmetic.cache.rounded(k), arithmetic.cache.rounded(v)
    if arithmetic.half_attention:
        attended = forward(q.half(), k.half(), v.half(), *masks).to(q.dtype)
        mask = masks[0] if masks else None
        return _summed_in_float16(attended, torch.tensor(k.shape[1]) if mask is None else mask.sum(-1, keepdim=True))
    return forward(q, k, v, *masks)


def _summed_in_float16(attended: Tensor, keys: Tensor) -> Tensor:
    """Adds an error of the size that ggml's flash attention has on the CPU, in builds that sum the values in float16.

    That sum is rounded once for each visible key, and on average its square is then half of the final one.
    """
    size = (keys / 2 * one_rounding(FLOAT16, torch.float16)).sqrt()
    signs = torch.randint(2, attended.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return attended * (1 + size.to(attended) * signs.to(attended))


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
