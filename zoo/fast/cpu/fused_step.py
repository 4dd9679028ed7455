"""The decode step as one call into compiled code. It gives way to the modules whenever it might differ from them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refzoo.models import Decodable
from refzoo.ops import KVCache
from refzoo.ops.watching import all_are_watched, is_watched
from refzoo.steps import PREFILL_TOKENS, CachedStep

from ..snapshot import Snapshot
from .fusion import Fusion, Unfusable
from .fusions import MODELS, fuse, unknown_model

AGREEMENT = 1e-10  # the squared error, relative, that another order of float32 sums can explain


class FusedStep(CachedStep):
    """`give_way` is told the reason each time that the modules take over."""

    def __init__(
        self, module: Decodable, lengths: Sequence[int], give_way: Callable[[str], None], **bound: object
    ) -> None:
        super().__init__(module, lengths, PREFILL_TOKENS, **bound)
        self.give_way = give_way
        self.fusion: Fusion | None = None
        self._snapshot: Snapshot | None = None  # of the model when `fusion` was last made, or found impossible
        self._is_known = type(module) in MODELS  # No edit makes another class fusable, so it needs no snapshot.
        self._capacity = 0  # The cache's buffers move when it grows.

    def extend(self, ids: Tensor, cache: KVCache) -> Tensor:
        if not self._is_known:
            self.give_way(unknown_model(self.module))
        elif all_are_watched():
            self.give_way("a hook watches every module")
        elif torch.is_autocast_enabled("cpu"):
            self.give_way("autocast is on")
        elif cache.span < cache.capacity:
            if not (self._snapshot and self._snapshot.holds() and self._capacity == cache.capacity):
                return self._fuse_afresh(ids, cache)
            if self.fusion:
                return self.fusion(ids)
        return super().extend(ids, cache)

    def _fuse_afresh(self, ids: Tensor, cache: KVCache) -> Tensor:
        """Takes this step both ways. The comparison is a last guard, against a change that no check has seen."""
        self.fusion = None
        self._snapshot = Snapshot(self.module)
        self._capacity = cache.capacity
        try:
            self._require_undisturbed()
            fusion = fuse(self.module, cache, **self.bound)
        except Unfusable as reason:
            self.give_way(str(reason))
            return super().extend(ids, cache)
        lengths = cache.lengths.tolist()
        fused = fusion(ids)
        cache.rewind(lengths)
        logits = super().extend(ids, cache)
        if fused.shape == logits.shape and (fused - logits).square().sum() <= AGREEMENT * logits.square().sum():
            self.fusion = fusion
        else:
            self.give_way("its first step differs from theirs")
        return logits

    def _require_undisturbed(self) -> None:
        for path, module in self.module.named_modules():
            if is_watched([module]):
                raise Unfusable("a hook watches a module")
            if module.training:
                raise Unfusable(f"{path or 'the model'} is in training mode")
