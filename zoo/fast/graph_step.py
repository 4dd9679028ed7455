"""The decode step of `cuda_graph` and `compile`. It falls back to the plain modules if it might differ from them."""

import math
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from torch import Tensor

from refzoo.models import Decodable
from refzoo.ops import KVCache
from refzoo.ops.watching import all_are_watched, is_watched
from refzoo.steps import ROOM, CachedStep

from .static_decoder import Shortcuts, StaticDecoder

STEPS_AHEAD = 8


class Shelf:
    """Where a model keeps its latest decoder between generations. A pickle or a deep copy of it is empty."""

    def __init__(self) -> None:
        self._held: deque[StaticDecoder] = deque(maxlen=1)

    def put(self, decoder: StaticDecoder) -> None:
        self._held.append(decoder)

    def take(self) -> StaticDecoder | None:
        """A deque's `pop` is atomic, so no two threads get the same one."""
        with suppress(IndexError):
            return self._held.pop()
        return None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Shelf, ()


class GraphStep(CachedStep):
    """It takes its decoder from `shelf` if that one fits, and leaves its own there once nothing refers to the step."""

    def __init__(
        self,
        module: Decodable,
        lengths: Sequence[int],
        new_tokens: int,
        shortcuts: Shortcuts,
        shelf: Shelf,
        **bound: object,
    ) -> None:
        super().__init__(module, lengths, None, **bound)
        self.new_tokens = new_tokens
        self.shortcuts = shortcuts
        self.shelf = shelf
        self._unchecked_steps = 0
        self._has_warned = False

    def new_cache(self, batch: int, prompt: int) -> KVCache:
        capacity = math.ceil((prompt + self.new_tokens) / ROOM) * ROOM  # Prompts of like length then share a graph.
        self.decoder = self._kept(batch, capacity) or StaticDecoder(
            self.module, batch, capacity, self.shortcuts, self.bound
        )
        if not self.bound:  # A graph reads the very tensors that were bound, such as one clip's encoding.
            weakref.finalize(self, self.shelf.put, self.decoder)
        return self.decoder.cache

    def _kept(self, batch: int, capacity: int) -> StaticDecoder | None:
        kept = self.shelf.take()
        if kept is None or kept.module is not self.module or kept.shortcuts != self.shortcuts:
            return None
        if kept.cache.positions.shape != (batch, capacity) or not kept.is_current():
            return None
        kept.clear()
        return kept

    def prefill(self, ids: Tensor, cache: KVCache) -> Tensor:
        with _as_by_default(cache):
            return super().prefill(ids, cache)

    def steps_ahead(self, most: int) -> int:
        """A look at thousands of experts takes longer than a step, so one serves all the steps that follow at once."""
        if self.cache is None or not self.shortcuts.cuda_graph or not self._is_ready() or self.decoder.obstacle:
            return 1  # A hook must see no step past the end token.
        self._unchecked_steps = min(STEPS_AHEAD, most)
        return self._unchecked_steps

    def extend(self, ids: Tensor, cache: KVCache) -> Tensor:
        if self._unchecked_steps:
            self._unchecked_steps -= 1
        elif not self._is_ready():
            if self._is_disturbed():
                return self._plain(ids, cache)
            self.decoder.prepare(ids)
        if not self.decoder.obstacle:
            return self.decoder(ids)
        if not self._has_warned:
            self._has_warned = True
            asked = "cuda_graph" if self.shortcuts.cuda_graph else "compile"
            warnings.warn(f"{asked} falls back to the plain modules: {self.decoder.obstacle}", stacklevel=2)
        return self._plain(ids, cache)

    def _plain(self, ids: Tensor, cache: KVCache) -> Tensor:
        with _as_by_default(cache):
            return self.module(ids, cache=cache, **self.bound)[:, -1]

    def _is_ready(self) -> bool:
        return self.decoder.is_current() and not all_are_watched()

    def _is_disturbed(self) -> bool:
        modules = list(self.module.modules())
        return all_are_watched() or is_watched(modules) or any(module.training for module in modules)


@contextmanager
def _as_by_default(cache: KVCache) -> Iterator[None]:
    """Attention is shown no empty slot, so a hook or an edit sees the tensors that it sees by default."""
    cache.static = False
    cache.span = int(cache.lengths.max())
    try:
        yield
    finally:
        cache.static = True
        cache.span = cache.capacity
