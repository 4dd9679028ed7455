"""The decode step as one call into compiled code. It gives way to the modules whenever it might differ from them."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refzoo.models import Decodable
from refzoo.ops import KVCache
from refzoo.ops.watching import all_are_watched
from refzoo.steps import PREFILL_TOKENS, CachedStep

from ..snapshot import Snapshot
from .fusion import Fusion, Unfusable
from .fusions import MODELS, fuse, unknown_model
from .program import kernel_threads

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
            self._suspend("a hook watches every module")
        elif torch.is_autocast_enabled("cpu"):
            self._suspend("autocast is on")
        elif cache.span < cache.capacity:
            if not (self._snapshot and self._snapshot.holds() and self._capacity == cache.capacity):
                return self._fuse_afresh(ids, cache)
            logits = self._fused_logits(ids)
            if logits is not None:
                return logits
        return super().extend(ids, cache)

    def _fused_logits(self, ids: Tensor) -> Tensor | None:
        """None, with the cache as it was, if there is no fusion or it meets an expert that it cannot run."""
        if not self.fusion:
            return None
        try:
            return self.fusion(ids)
        except Unfusable as reason:
            self.fusion.undo()
            self._drop_fusion(str(reason))
            return None

    def _fuse_afresh(self, ids: Tensor, cache: KVCache) -> Tensor:
        """Takes this step both ways. The comparison is a last guard, against a change that no check has seen."""
        self.fusion = None
        self._snapshot = Snapshot(self.module)
        self._capacity = cache.capacity
        try:
            self.fusion = fuse(self.module, cache, self._snapshot.code, **self.bound)
        except Unfusable as reason:
            self._drop_fusion(str(reason))
        fused = self._fused_logits(ids)
        fusion = self.fusion
        if fused is None or fusion is None:
            return super().extend(ids, cache)
        fusion.undo()
        is_hampered = kernel_threads() < torch.get_num_threads()
        if is_hampered:  # The first step's time includes translating the experts.
            fusion(ids)
            fusion.undo()
        self.fusion = None  # It is unproven until the modules agree.
        started = time.perf_counter()
        logits = super().extend(ids, cache)
        their_seconds = time.perf_counter() - started
        if fused.shape != logits.shape or not (fused - logits).square().sum() <= AGREEMENT * logits.square().sum():
            self.give_way("its first step differs from theirs")
        elif is_hampered and fusion.seconds > their_seconds:
            self.give_way("PyTorch's OpenMP cannot be reached, and on one thread it is slower than they are")
        else:
            self.fusion = fusion
        return logits

    def _suspend(self, reason: str) -> None:
        """The modules may now leave a state of another type, or show it to a hook, so a later step translates again."""
        self._snapshot = None
        self._drop_fusion(reason)

    def _drop_fusion(self, reason: str) -> None:
        self.fusion = None
        self.give_way(reason)
