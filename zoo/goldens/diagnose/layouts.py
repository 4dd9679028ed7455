"""The mistakes that show in a tensor's values alone: the right numbers in another order, or scaled."""

from collections.abc import Iterable, Iterator
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from refzoo.goldens.candidates.shapes import has_positions_first, overlap
from refzoo.goldens.judge.verdicts import Line
from refzoo.goldens.record.keys import Trait, has_trait
from refzoo.goldens.record.measures import error_of

from .explanations import Explanation

# With fewer than these, a fitted cause would match anything.
LEAST_POSITIONS = 3
LEAST_FRAMES = 4
LEAST_VALUES = 31
SPANS_SHOWN = 3
LONGEST_WINDOW = 7  # No model's convolution reaches further back.
PLAINLY_WORSE = 100  # as a factor on a squared error
# Any n values of one distribution agree to about 1 / n once they are sorted, so the limit must be far below that.
BELOW_CHANCE = 1e-3
OUT_OF_ORDER = 1e-3  # A smaller error is not that of values in other places.


class Variant(NamedTuple):
    cause: str
    values: Tensor  # what that mistake would make of the right values


class Layouts:
    """The explanations of a failure that need no model. The shape of `given` must fit."""

    def __init__(self, failure: Line, given: Tensor, exact: Tensor) -> None:
        self.failure = failure
        self.key = failure["name"]
        found = overlap(self.key, given, exact.shape)
        assert found is not None
        self.given = found.values.double()
        self.exact = exact[found.region].to("cpu", torch.float64)

    def definite(self, head_dim: int | None) -> list[Explanation]:
        """The explanations that name one mistake, the likelier first."""
        given, exact = self.given, self.exact
        variants = [
            Variant("a tensor that was never written: it is all zeros", exact * 0),
            *_other_layouts(exact, head_dim),
            Variant("log-probabilities, in place of logits", exact.log_softmax(-1)),
            _scaled(given, exact),
        ]
        if has_trait(self.key, Trait.READS_A_WINDOW):
            variants += _stale_windows(given, exact)
        if has_trait(self.key, Trait.BATCH_NORM) and exact.shape[1] >= LEAST_FRAMES:
            variants.append(_other_statistics(given, exact))
        return self._explained(variants)

    def general(self, start: int) -> list[Explanation]:
        """The explanations that many mistakes would fit. `start` is the position of the first row."""
        given, exact = self.given, self.exact
        variants: list[Variant] = []
        if has_positions_first(self.key, exact.shape):
            variants += _unwritten(given.flatten(1), exact, start)
        if has_positions_first(self.key, exact.shape) and len(exact) >= LEAST_POSITIONS:
            variants += _moved_rows(given, exact)
            if has_trait(self.key, Trait.NORM):
                variants.append(_other_weight(given, exact))
            offset = (given - exact).mean(0)
            variants.append(Variant("a lost or wrong bias: the same offset at every position", exact + offset))
        beats_chance = self.failure["limit"] * exact.numel() < BELOW_CHANCE
        if exact.numel() >= LEAST_VALUES and beats_chance and (self.failure["error"] or 0) > OUT_OF_ORDER:
            variants.append(_shuffled(given, exact))
        return self._explained(variants)

    def _explained(self, variants: Iterable[Variant]) -> list[Explanation]:
        return [Explanation(variant.cause, error_of(self.key, self.given, variant.values)) for variant in variants]


def _unwritten(given: Tensor, exact: Tensor, start: int) -> Iterator[Variant]:
    """`given` is [positions, channels]."""
    is_zero = given == 0
    rows, channels = is_zero.all(1), is_zero.all(0)
    if rows.any():
        cause = f"rows of zeros that were never written, at position {spans(rows, start)}"
        yield Variant(cause, (exact.flatten(1) * ~rows[:, None]).view_as(exact))
    elif channels.any():
        cause = f"zeros that were never written, in channel {spans(channels)}"
        yield Variant(cause, (exact.flatten(1) * ~channels).view_as(exact))


def spans(chosen: Tensor, start: int = 0) -> str:
    """The True places of a row, as "3, 8 to 15, …"."""
    edges = torch.diff(chosen.int(), prepend=torch.zeros(1), append=torch.zeros(1)).nonzero().flatten() + start
    texts = [str(first) if end == first + 1 else f"{first} to {end - 1}" for first, end in edges.view(-1, 2).tolist()]
    return ", ".join(texts if len(texts) <= SPANS_SHOWN else [*texts[:SPANS_SHOWN], "…"])


def _moved_rows(given: Tensor, exact: Tensor) -> Iterator[Variant]:
    yield Variant("rows that lie one position late", torch.cat((given[:1], exact[:-1])))
    yield Variant("rows that lie one position early", torch.cat((exact[1:], given[-1:])))
    yield Variant("the first position's row at every position", exact[:1].expand_as(exact))
    yield Variant("the last position's row at every position", exact[-1:].expand_as(exact))


def _other_layouts(exact: Tensor, head_dim: int | None) -> Iterator[Variant]:
    views = [exact]
    if head_dim and exact.ndim == 2 and exact.shape[1] % head_dim == 0:
        views.append(exact.unflatten(1, (-1, head_dim)))
    for view in views:
        _, *other_orders = permutations(range(view.ndim))
        for axes in other_orders:
            cause = f"a transposed layout, with the axes of {list(view.shape)} in the order {axes}"
            yield Variant(cause, view.permute(axes).reshape(exact.shape))
    by_head = views[-1]
    if by_head.shape[-1] % 2 == 0:
        for order, pairs in (("adjacent", (2, -1)), ("half-split", (-1, 2))):
            cause = f"a permuted layout, with each head's channels in {order} order, as RoPE pairing would have them"
            yield Variant(cause, by_head.unflatten(-1, pairs).mT.reshape(exact.shape))


def _scaled(given: Tensor, exact: Tensor) -> Variant:
    factor = float((given * exact).sum() / exact.square().sum())
    return Variant(f"a constant factor of {factor:.6g}", exact * factor)


def _stale_windows(given: Tensor, exact: Tensor) -> Iterator[Variant]:
    """Any values at the first positions come from some window, so the evidence is that all later ones are right."""
    length = min(LONGEST_WINDOW, len(exact) - LEAST_POSITIONS)
    gaps = (given - exact).square().sum(-1)
    if length > 0 and gaps[0] > gaps[length:].max() * PLAINLY_WORSE:
        cause = "a convolution's window that is not empty at the start: it holds padding or another sample's tokens"
        yield Variant(cause, torch.cat((given[:length], exact[length:])))


def _other_statistics(given: Tensor, exact: Tensor) -> Variant:
    """Fits each channel's scale and offset, since the port's statistics may include a padding frame."""
    offsets = given.mean(1, keepdim=True)
    theirs = given - offsets
    ours = exact - exact.mean(1, keepdim=True)
    scales = (ours * theirs).sum(1, keepdim=True) / ours.square().sum(1, keepdim=True)
    cause = "batch norm in training mode, on the clip's own statistics or others than the stored ones"
    return Variant(cause, ours * scales + offsets)


def _other_weight(given: Tensor, exact: Tensor) -> Variant:
    theirs = given.flatten(0, -2)
    ours = exact.flatten(0, -2)
    scales = (theirs * ours).sum(0) / ours.square().sum(0)
    return Variant("other values in the norm weight", exact * scales.nan_to_num())


def _shuffled(given: Tensor, exact: Tensor) -> Variant:
    """Puts each of our values where the port has the value of the same rank."""
    ranked = exact.flatten().sort().values
    placed = torch.empty_like(ranked).scatter(0, given.flatten().argsort(), ranked)
    return Variant("a permuted layout: the right values in another order", placed.view_as(exact))
