"""A loss over a language head's logits, of which only those of a few tokens exist at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from refzoo.axes import language_heads
from refzoo.loaders.edits import is_exactly
from refzoo.models import CausalLM, CohereAsr
from refzoo.ops.devices import brought_to, moved
from refzoo.ops.errors import require
from refzoo.ops.watching import all_are_watched, hook_ids

TOKENS_AT_ONCE = 256

PieceLoss = Callable[[Tensor, slice], Tensor]  # The logits [n, V] of those tokens, to their term of the loss.


def separable_head(module: nn.Module) -> nn.Module | None:
    """The language head, if calling `module.model` and then the head in pieces is the same as calling the module.

    A hook expects one call for the pass, and a wrapper or another forward may do more than those two calls.
    """
    if type(module).forward not in (CausalLM.forward, CohereAsr.forward) or not is_exactly(module, type(module)):
        return None
    (head,) = language_heads(module)
    is_watched = all_are_watched() or hook_ids([module, head]) or module._backward_hooks or head._backward_hooks
    return head if is_exactly(head, nn.Linear) and not is_watched else None


def loss_in_pieces(head: nn.Module, hidden: Tensor, piece_loss: PieceLoss) -> Tensor:
    """The sum of `piece_loss` over the logits of `hidden` [N, D]."""
    trained = {name: weight for name, weight in head.named_parameters() if weight.requires_grad}

    def term(tokens: slice, states: Tensor, *weights: Tensor) -> Tensor:
        logits = functional_call(head, dict(zip(trained, weights, strict=True)), brought_to(head, states[tokens]))
        return piece_loss(moved(logits, states.device), tokens)

    pieces = [slice(start, start + TOKENS_AT_ONCE) for start in range(0, len(hidden), TOKENS_AT_ONCE)]
    inputs = (hidden, *trained.values())
    has_gradient = torch.is_grad_enabled() and any(given.requires_grad for given in inputs)
    if has_gradient and not _is_float16(brought_to(head, hidden[:0])):
        return _GradientAtOnce.apply(term, pieces, *inputs)
    # In float16 a gradient would underflow without the scaler's factor, which only the backward pass knows.
    return torch.stack([checkpoint(term, tokens, *inputs, use_reentrant=False) for tokens in pieces]).sum()


def _is_float16(x: Tensor) -> bool:
    kind = x.device.type
    return (torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype) == torch.float16


class _GradientAtOnce(torch.autograd.Function):
    """Takes each piece's gradient while its logits exist. Computing them again would add half to the head's work."""

    @staticmethod
    def forward(context: Any, term: Callable[..., Tensor], pieces: list[slice], *inputs: Tensor) -> Tensor:
        leaves = [given.detach().requires_grad_(given.requires_grad) for given in inputs]
        terms = []
        for tokens in pieces:
            with torch.enable_grad():
                loss = term(tokens, *leaves)
            loss.backward()
            terms.append(loss.detach())
        context.save_for_backward(*(leaf.grad for leaf in leaves))
        return torch.stack(terms).sum()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        require(not torch.is_grad_enabled(), "this loss has no second derivative; use next_token_loss on the logits")
        return None, None, *(None if held is None else held * factor.to(held.device) for held in context.saved_tensors)
