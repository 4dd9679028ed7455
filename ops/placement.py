"""Where the tokens of one forward pass stand: their positions, who sees whom, and which of them are padding."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .attention import causal_mask, needs_its_mask
from .watching import hook_ids

QUERIES_AT_ONCE = 512


@dataclass(frozen=True)
class Placement:
    """The one value that a backbone hands to all its layers. Each layer derives its own mask from it."""

    positions: Tensor  # [B, T]: what RoPE and windows go by
    slots: Tensor  # [B or 1, T]: where the tokens are among the keys
    key_positions: Tensor  # [B, S]
    real: Tensor | None = None  # [B, T]: False on padding. None means that there is none.
    real_keys: Tensor | None = None  # [B, S], where there is padding among the keys
    sees: Tensor | None = None  # [B or 1, T, S], where the caller says outright who sees whom
    from_start: bool = False  # whether every row's slots and positions are known to be 0, 1, 2 …

    def is_causal(self, window: int | None = None) -> bool:
        """Whether `mask` would only show token i the keys 0 to i. No tensor is read, so no GPU is waited for."""
        fits_the_window = window is None or self.positions.shape[1] <= window
        return self.from_start and self.sees is None and self.real_keys is None and fits_the_window

    def mask(self, window: int | None = None) -> Tensor:
        """[B or 1, T, S], True where a key is visible. With a `window`, only that many of the latest positions are."""
        mask = self.sees
        if mask is None:
            mask = causal_mask(self.slots, self.key_positions.shape[1])
        if self.real_keys is not None:
            mask = mask & self.real_keys[:, None]
        if window is not None:
            mask = mask & (self.key_positions[:, None] > self.positions[..., None] - window)
        return mask

    def to(self, device: torch.device) -> "Placement":
        if device == self.positions.device:
            return self
        held: dict[str, Any] = {name: one.to(device) for name, one in vars(self).items() if isinstance(one, Tensor)}
        return replace(self, **held)

    def part(self, queries: slice, keys: slice) -> "Placement":
        """The placement of some of the tokens among some of the keys."""
        return replace(
            self,
            positions=self.positions[:, queries],
            slots=self.slots[:, queries],
            key_positions=self.key_positions[:, keys],
            real=None if self.real is None else self.real[:, queries],
            real_keys=None if self.real_keys is None else self.real_keys[:, keys],
            sees=None if self.sees is None else self.sees[:, queries, keys],
            from_start=False,
        )


def attend_placed(
    attend: nn.Module, q: Tensor, k: Tensor, v: Tensor, placement: Placement, window: int | None = None
) -> Tensor:
    """`attend(q, k, v, mask)`, or with `is_causal` where that says the same.

    A long pass that needs a mask goes in parts, since the whole mask grows with the length squared.
    A hook on `attend` or its probabilities expects one call for the pass, and so gets the whole.
    """
    count = q.shape[1]
    if placement.is_causal(window) and not needs_its_mask(attend):
        return attend(q, k[:, :count], v[:, :count], is_causal=True)  # A static cache also shows its empty slots.
    if count <= QUERIES_AT_ONCE or placement.sees is not None or hook_ids(attend.modules()):
        return attend(q, k, v, placement.mask(window))
    cached = k.shape[1] - count
    parts = []
    # The last part is the largest. With it first, the others fit into the memory that it frees.
    for start in reversed(range(0, count, QUERIES_AT_ONCE)):
        queries = slice(start, start + QUERIES_AT_ONCE)
        keys = slice(cached + queries.stop)
        parts.append(attend(q[:, queries], k[:, keys], v[:, keys], placement.part(queries, keys).mask(window)))
    return torch.cat(parts[::-1], 1)
