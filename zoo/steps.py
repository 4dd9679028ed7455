"""A module and its cache, as a step for the generation loop."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from refzoo.models import Decodable
from refzoo.ops import KVCache

from .watching import Prompts, is_hooked, running

PREFILL_TOKENS = 512  # A longer prompt is run in pieces of this many tokens.
GPU_PREFILL_TOKENS = 8192  # in all rows together. Only a first piece needs no mask, and so can use flash attention.
ROOM = 256  # slots for new tokens before the cache first grows


class CachedStep:
    """Takes a prompt [B, T], padded on the right to rows of `lengths`, and then one new column at a time.

    `module` needs `new_cache(batch, capacity)` and a forward with `cache` and `keep`, and with `lengths` if its
    cache cannot rewind. It is also given `bound` on every call, such as the `memory` of the speech model.
    """

    def __init__(
        self, module: Decodable, lengths: Sequence[int] | None = None, piece: int | None = None, **bound: object
    ) -> None:
        self.module = module
        self.lengths = lengths
        self.piece = piece
        self.bound = bound
        self.cache: KVCache | None = None

    def __call__(self, ids: Tensor) -> Tensor:
        if self.cache is None:
            self.cache = self.new_cache(*ids.shape)
            with running(Prompts.of(self.lengths or [ids.shape[1]] * len(ids))):
                return self.prefill(ids, self.cache)
        with running(Prompts(None, [()] * len(ids))):
            return self.extend(ids, self.cache)

    def steps_ahead(self, most: int) -> int:
        """How many steps the loop takes next, one straight after another, before it reads their tokens."""
        return 1

    def new_cache(self, batch: int, prompt: int) -> KVCache:
        return self.module.new_cache(batch, prompt + ROOM)

    def prefill(self, ids: Tensor, cache: KVCache) -> Tensor:
        lengths = self.lengths or [ids.shape[1]] * len(ids)
        piece = self.piece or self._usual_piece(ids)
        last: dict[int, Tensor] = {}
        for start in range(0, ids.shape[1], piece):
            part = ids[:, start : start + piece]
            real = (torch.tensor(lengths, device=ids.device) - start).clamp(0, part.shape[1])
            ending = [row for row, length in enumerate(lengths) if start < length <= start + piece]
            keep = (real[:, None] - 1).clamp(min=0)
            # Padding must not reach a state from which it cannot be dropped again.
            padding = {} if cache.can_rewind else {"lengths": real}
            logits = self.module(part, cache=cache, keep=keep if ending else keep[:, :0], **padding, **self.bound)
            last |= {row: logits[row, 0] for row in ending}
        cache.rewind(lengths)
        return torch.stack([last[row] for row in range(len(ids))])

    def _usual_piece(self, ids: Tensor) -> int:
        """A hook sees the same pieces on every device."""
        if ids.is_cuda and isinstance(self.module, nn.Module) and not is_hooked(self.module):
            return max(PREFILL_TOKENS, GPU_PREFILL_TOKENS // len(ids))
        return PREFILL_TOKENS

    def extend(self, ids: Tensor, cache: KVCache) -> Tensor:
        if cache.span == cache.capacity:
            cache.grow(cache.capacity * 3 // 2)
        return self.module(ids, cache=cache, **self.bound)[:, -1]
