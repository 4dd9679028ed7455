"""The mistakes that show in a tensor's values alone: the right numbers in another order, or scaled."""

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from .key_traits import Trait, has_trait

# With fewer than these, a fitted cause would match anything.
LEAST_POSITIONS = 3
LEAST_FRAMES = 4
LEAST_VALUES = 31
LONGEST_WINDOW = 7  # No model's convolution reaches further back.
PLAINLY_WORSE = 100  # as a factor on a squared error


class Guess(NamedTuple):
    cause: str
    values: Tensor  # what that mistake would make of the right values


def rearrangements(key: str, given: Tensor, exact: Tensor, head_dim: int | None) -> Iterator[Guess]:
    """The likelier causes come first. Both tensors have one shape, and are float64."""
    is_norm = has_trait(key, Trait.NORM)
    yield from _other_layouts(exact, head_dim)
    yield Guess("log-probabilities, in place of logits", exact.log_softmax(-1))
    yield _scaled(given, exact, is_norm)
    if has_trait(key, Trait.READS_A_WINDOW):
        yield from _stale_windows(given, exact)
    if has_trait(key, Trait.BATCH_NORM) and exact.shape[1] >= LEAST_FRAMES:
        yield _other_statistics(given, exact)
    elif exact.ndim > 1 and len(exact) >= LEAST_POSITIONS and not has_trait(key, Trait.NO_POSITIONS):
        if is_norm:
            yield _other_weight(given, exact)
        yield Guess("a lost or wrong bias: the same offset at every position", exact + (given - exact).mean(0))
    if exact.numel() >= LEAST_VALUES:
        yield _shuffled(given, exact)


def _other_layouts(exact: Tensor, head_dim: int | None) -> Iterator[Guess]:
    views = [exact]
    if head_dim and exact.ndim == 2 and exact.shape[1] % head_dim == 0:
        views.append(exact.unflatten(1, (-1, head_dim)))
    for view in views:
        _, *other_orders = permutations(range(view.ndim))
        for axes in other_orders:
            cause = f"a transposed layout, with the axes of {list(view.shape)} in the order {axes}"
            yield Guess(cause, view.permute(axes).reshape(exact.shape))
    by_head = views[-1]
    if by_head.shape[-1] % 2 == 0:
        for order, pairs in (("adjacent", (2, -1)), ("half-split", (-1, 2))):
            cause = f"a permuted layout, with each head's channels in {order} order, as RoPE pairing would have them"
            yield Guess(cause, by_head.unflatten(-1, pairs).mT.reshape(exact.shape))


def _scaled(given: Tensor, exact: Tensor, is_norm: bool) -> Guess:
    factor = float((given * exact).sum() / exact.square().sum())
    cause = f"a constant factor of {factor:.6g}"
    if is_norm:
        cause += ", as if the norm weight were scaled"
    return Guess(cause, exact * factor)


def _stale_windows(given: Tensor, exact: Tensor) -> Iterator[Guess]:
    """Any values at the first positions come from some window, so the evidence is that all later ones are right."""
    length = min(LONGEST_WINDOW, len(exact) - LEAST_POSITIONS)
    gaps = (given - exact).square().sum(-1)
    if length > 0 and gaps[0] > gaps[length:].max() * PLAINLY_WORSE:
        cause = "a convolution's window that is not empty at the start: it holds padding or another sample's tokens"
        yield Guess(cause, torch.cat((given[:length], exact[length:])))


def _other_statistics(given: Tensor, exact: Tensor) -> Guess:
    """Fits each channel's scale and offset, since the port's statistics may include a padding frame."""
    offsets = given.mean(1, keepdim=True)
    theirs = given - offsets
    ours = exact - exact.mean(1, keepdim=True)
    scales = (ours * theirs).sum(1, keepdim=True) / ours.square().sum(1, keepdim=True)
    cause = "batch norm in training mode, on the clip's own statistics or others than the stored ones"
    return Guess(cause, ours * scales + offsets)


def _other_weight(given: Tensor, exact: Tensor) -> Guess:
    theirs = given.flatten(0, -2)
    ours = exact.flatten(0, -2)
    scales = (theirs * ours).sum(0) / ours.square().sum(0)
    return Guess("other values in the norm weight", exact * scales.nan_to_num())


def _shuffled(given: Tensor, exact: Tensor) -> Guess:
    """Puts each of our values where the port has the value of the same rank."""
    ranked = exact.flatten().sort().values
    placed = torch.empty_like(ranked).scatter(0, given.flatten().argsort(), ranked)
    return Guess("a permuted layout: the right values in another order", placed.view_as(exact))
