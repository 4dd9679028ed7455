"""Making batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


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
