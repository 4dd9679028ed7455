"""Making batches."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from .watching import is_hooked, warn_of_padding

T = TypeVar("T")
TOKENS_IN_A_BATCH = 1024  # of several rows, with their padding


@dataclass(frozen=True)
class TokenRow:
    """One row of a batch. A model that needs more than the ids has a subclass."""

    ids: Sequence[int]

    @property
    def kind(self) -> Hashable:
        """Only rows of one kind can share a batch."""
        return 0

    @property
    def size(self) -> int:
        """The row's memory cost, in tokens."""
        return len(self.ids)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both rows start with."""
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def pad_right(rows: Sequence[Sequence[float]], fill: float = 0, device: torch.device | str = "cpu") -> Tensor:
    """[rows, the longest row's length], with `fill` after the end of each shorter row."""
    width = max(map(len, rows))
    padded = [list(row) + [fill] * (width - len(row)) for row in rows]
    return torch.tensor(padded, device=device)


def groups(items: Iterable[T], fits: Callable[[list[T]], bool]) -> Iterator[list[T]]:
    """Runs of neighbours, each as long as `fits` allows, and never empty."""
    group: list[T] = []
    for item in items:
        if group and not fits([*group, item]):
            yield group
            group = []
        group.append(item)
    if group:
        yield group


def sorted_batches(
    lengths: Sequence[int],
    batch_size: float = math.inf,
    tokens: float = TOKENS_IN_A_BATCH,
    *,
    kinds: Sequence[Hashable] | None = None,
    most_padding: float = math.inf,
    keeps_order: bool = False,
) -> Iterator[list[int]]:
    """The indices of rows that run together. They are of one kind, and of like lengths, which need the least padding.

    A batch of several rows has at most `tokens` tokens, padding included.
    """
    numbers: dict[Hashable, int] = {}
    kind_of = [numbers.setdefault(kind, len(numbers)) for kind in kinds or [0] * len(lengths)]
    order = list(range(len(lengths)))
    if not keeps_order:
        order.sort(key=lambda index: (kind_of[index], -lengths[index]))

    def fits(batch: list[int]) -> bool:
        own = [lengths[index] for index in batch]
        padded = len(batch) * max(own)
        is_small = len(batch) <= batch_size and padded <= tokens and padded - sum(own) <= most_padding
        return is_small and kind_of[batch[0]] == kind_of[batch[-1]]

    return groups(order, fits)


def in_batches(
    module: nn.Module,
    lengths: Sequence[int],
    batch_size: int,
    tokens: float = TOKENS_IN_A_BATCH,
    *,
    kinds: Sequence[Hashable] | None = None,
    most_padding: float = math.inf,
) -> Iterator[list[int]]:
    """`sorted_batches` for a user's inputs. They keep their order while a hook is on."""
    is_watched = is_hooked(module)
    batches = sorted_batches(
        lengths, batch_size, tokens, kinds=kinds, most_padding=most_padding, keeps_order=is_watched
    )
    for batch in batches:
        warn_of_padding(module, [lengths[index] for index in batch])
        yield batch
