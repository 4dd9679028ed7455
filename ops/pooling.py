"""One vector from the states of a whole sequence."""

from typing import Literal

import torch
from torch import Tensor, nn

from .norms import at_least_float32

Pooling = Literal["last", "mean", "first"]


class Pool(nn.Module):
    """States [B, T, D] to [B, D]: the last, the mean or the first of those that `counted` [B, T] marks.

    Where a row marks none, its last and its first are both the state at 0.
    """

    def __init__(self, kind: Pooling) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, states: Tensor, counted: Tensor) -> Tensor:
        if self.kind == "mean":
            total = states.masked_fill(~counted[..., None], 0).sum(1, dtype=at_least_float32(states.dtype))
            return (total / counted.sum(1, keepdim=True)).to(states.dtype)
        # `argmax` takes the first of equal values, and the count of marks is highest from the last mark on.
        place = (counted.cumsum(1) if self.kind == "last" else counted.int()).argmax(1)
        return torch.take_along_dim(states, place[:, None, None], 1)[:, 0]

    def extra_repr(self) -> str:
        return self.kind


class UnitLength(nn.Module):
    """x / ‖x‖ on the last axis, in float32 at least."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x.to(at_least_float32(x.dtype)), dim=-1)
