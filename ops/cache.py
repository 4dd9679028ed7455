"""The key/value cache, and the bookkeeping of positions, slots and visibility around it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .attention import causal_mask
from .errors import RefzooError, require


class KVCache:
    """Preallocated keys and values, [B, capacity, K, Dh] per layer. The caller owns it.

    Each row writes at its own next slot, `lengths[row]`, so rows can differ in length. A `static`
    cache always shows attention every slot: shapes never change, as a CUDA graph needs, and it
    is the caller who must stay within the capacity.
    """

    def __init__(
        self,
        layers: int,
        batch: int,
        capacity: int,
        heads: int,
        head_dim: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        static: bool = False,
    ) -> None:
        def allocate() -> Tensor:  # each head's slots lie together, which is how attention reads them
            return torch.zeros(batch, heads, capacity, head_dim, dtype=dtype, device=device).transpose(1, 2)

        self.keys = [allocate() for _ in range(layers)]
        self.values = [allocate() for _ in range(layers)]
        self.lengths = torch.zeros(batch, dtype=torch.long, device=device)
        self.capacity, self.static = capacity, static
        self.span = capacity if static else 0  # slots that attention is shown; an int, so no GPU is waited for
        self._rows = torch.arange(batch, device=device)[:, None]
        self._slots = self._rows

    def claim(self, count: int) -> Tensor:
        """Takes the next `count` slots of every row, for the writes of one forward pass. Gives them, [B, T]."""
        if not self.static:
            if self.span + count > self.capacity:
                raise RefzooError(f"the cache holds {self.capacity} tokens a row, and {self.span + count} are needed")
            self.span += count
        self._slots = self.lengths[:, None] + torch.arange(count, device=self.lengths.device)
        self.lengths += count
        return self._slots

    def write(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Stores k, v [B, T, K, Dh] in the claimed slots. Gives all keys and values so far, [B, S, K, Dh]."""
        keys, values = self.keys[layer], self.values[layer]
        keys[self._rows, self._slots] = k.to(keys.dtype)
        values[self._rows, self._slots] = v.to(values.dtype)
        return keys[:, : self.span], values[:, : self.span]

    def rewind(self, lengths: int | Sequence[int]) -> None:
        """Keeps the first `lengths` tokens of each row: drops padding, or returns to a shared prefix."""
        kept = torch.as_tensor(lengths)
        require(kept.min() >= 0 and kept.max() <= self.span, f"cannot rewind {self.span} cached tokens to {lengths}")
        self.lengths.copy_(kept)
        if not self.static:
            self.span = int(kept.max())

    def grow(self, capacity: int) -> None:
        """Moves to larger buffers, one layer at a time."""
        for buffers in (self.keys, self.values):
            for layer, old in enumerate(buffers):
                batch, _, heads, head_dim = old.shape
                buffers[layer] = old.new_zeros(batch, heads, capacity, head_dim).transpose(1, 2)
                buffers[layer][:, : self.capacity] = old
        self.capacity = capacity


def place(ids: Tensor, positions: Tensor | None, mask: Tensor | None, cache: KVCache | None) -> tuple[Tensor, Tensor]:
    """Claims slots for `ids` [B, T]. Gives their positions [B, T] and who sees whom, [B, T, S].

    Positions default to the slots. A mask [B, S] marks the real tokens among padding, and attention
    stays causal. A mask [B, T, S] is taken as it is.
    """
    if ids.ndim != 2 or (cache is not None and len(ids) != len(cache.lengths)):
        raise RefzooError(f"ids must be [batch, tokens], with the cache's batch size, not {list(ids.shape)}")
    batch, count = ids.shape
    keys = count if cache is None else cache.span + (0 if cache.static else count)
    shapes = [(batch, keys), (batch, count, keys), (1, count, keys)]
    if mask is not None and (mask.shape not in shapes or mask.is_floating_point()):
        raise RefzooError(f"the mask must be boolean, {shapes[0]} or {shapes[1]}, not {mask.dtype} {tuple(mask.shape)}")

    slots = torch.arange(count, device=ids.device)[None] if cache is None else cache.claim(count)
    if mask is None:
        mask = causal_mask(slots, keys)
    elif mask.ndim == 2:
        mask = causal_mask(slots, keys) & mask.bool()[:, None]
    return (slots if positions is None else positions).expand(batch, count), mask.bool()
