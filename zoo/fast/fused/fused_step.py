"""The decode step as one call into compiled code. It falls back to the plain modules if it might differ from them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refzoo.fast.snapshot import Snapshot
from refzoo.models import Decodable
from refzoo.ops import KVCache
from refzoo.ops.watching import all_are_watched
from refzoo.steps import PREFILL_TOKENS, CachedStep

from .fusion import Fusion, Unfusable
from .fusions import MODELS

AGREEMENT = 1e-10  # the squared error, relative, that another order of float32 sums can explain


class FusedStep(CachedStep):
    """`fall_back` is called with the reason whenever the plain modules run instead."""

    def __init__(
        self, module: Decodable, lengths: Sequence[int], fall_back: Callable[[str], None], **bound: object
    ) -> None:
        super().__init__(module, lengths, PREFILL_TOKENS, **bound)
        self.fall_back = fall_back
        self.fusion: Fusion | None = None
        self._snapshot: Snapshot | None = None  # of the model when `fusion` was last made, or found impossible
        self._capacity = 0  # The cache's buffers move when it grows.

    def extend(self, ids: Tensor, cache: KVCache) -> Tensor:
        if cache.span < cache.capacity:
            try:
                return self._try_fused(ids, cache)
            except Unfusable as reason:
                self.fusion = None
                self.fall_back(str(reason))
        return super().extend(ids, cache)

    def _try_fused(self, ids: Tensor, cache: KVCache) -> Tensor:
        kind = type(self.module)
        if kind not in MODELS:
            raise Unfusable(f"the model is a {kind.__name__}, which has no fused form")
        if all_are_watched() or torch.is_autocast_enabled("cpu"):
            self._snapshot = None  # The modules may leave a state of another type, so a later step translates again.
            raise Unfusable("a hook watches every module" if all_are_watched() else "autocast is on")
        if self._snapshot and self._snapshot.holds() and self._capacity == cache.capacity:
            return self.fusion(ids) if self.fusion else super().extend(ids, cache)

        self.fusion = None
        self._snapshot = Snapshot(self.module)
        self._capacity = cache.capacity
        fusion = Fusion(self.module, cache)
        MODELS[kind](fusion, fusion.exact(self.module, kind), **self.bound)

        # A translation's first step runs both ways, in case the other checks missed a change.
        fused = fusion(ids)
        fusion.undo()
        logits = super().extend(ids, cache)
        if fused.shape == logits.shape and (fused - logits).square().sum() <= AGREEMENT * logits.square().sum():
            self.fusion = fusion
        else:
            self.fall_back("its first step gave other logits than the plain modules")
        return logits
