"""Making batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from .sites import is_hooked, warn_of_padding

T = TypeVar("T")
TOKENS_IN_A_BATCH = 1024  # of several rows, with their padding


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


def in_batches(
    module: nn.Module, lengths: Sequence[int], batch_size: int, kinds: Sequence[int] | None = None
) -> Iterator[list[int]]:
    """The indices of rows that run together. Only rows of one kind do, and like lengths, unless a hook is on."""
    kinds = kinds or [0] * len(lengths)
    order = list(range(len(lengths)))
    if not is_hooked(module):
        order.sort(key=lambda index: (kinds[index], -lengths[index]))

    def fits(batch: list[int]) -> bool:
        padded = len(batch) * max(lengths[index] for index in batch)
        return len(batch) <= batch_size and padded <= TOKENS_IN_A_BATCH and kinds[batch[0]] == kinds[batch[-1]]

    for batch in groups(order, fits):
        warn_of_padding(module, [lengths[index] for index in batch])
        yield batch
