"""The decode step as a CUDA graph."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refzoo.models import Decodable
from refzoo.ops import Experts, KVCache
from refzoo.ops.watching import all_are_watched, is_watched
from refzoo.steps import PREFILL_TOKENS, CachedStep

from ..snapshot import Snapshot

STEPS_AHEAD = 8


class GraphStep(CachedStep):
    """A cache of fixed size, and on CUDA the step as a graph that the host launches several times before it waits."""

    def __init__(self, module: Decodable, lengths: Sequence[int], new_tokens: int, **bound: object) -> None:
        super().__init__(module, lengths, PREFILL_TOKENS, **bound)
        self.new_tokens = new_tokens
        self.steps_ahead = 1 if self._is_disturbed() else STEPS_AHEAD  # A hook must see no step past the end token.
        self._replay: Callable[[Tensor], Tensor] | None = None
        self._snapshot: Snapshot | None = None  # It also keeps alive the weights that the graph reads.

    def new_cache(self, batch: int, prompt: int) -> KVCache:
        return self.module.new_cache(batch, prompt + self.new_tokens, static=True)

    def forward(self, ids: Tensor) -> Tensor:
        """It has no data-dependent branch and reads nothing back, so it can be captured or compiled whole."""
        return self.module(ids, cache=self.cache, **self.bound)[:, -1]

    def extend(self, ids: Tensor, cache: KVCache) -> Tensor:
        if self._replay and self._snapshot and self._snapshot.holds() and not all_are_watched():
            return self._replay(ids)
        if not cache.can_rewind:
            # A capture needs one step that is then taken back.
            warnings.warn("cuda_graph gives way to the modules: a recurrent layer's state cannot rewind", stacklevel=2)
            return self.forward(ids)
        if any(isinstance(module, Experts) for module in self.module.modules()):
            # A graph would replay the experts that the captured token chose.
            warnings.warn("cuda_graph gives way to the modules: each token runs other experts", stacklevel=2)
            return self.forward(ids)
        if not ids.is_cuda or self._is_disturbed():
            return self.forward(ids)
        self._replay = self._capture(ids.clone(), cache)
        self._snapshot = Snapshot(self.module)
        return self._replay(ids)

    def _is_disturbed(self) -> bool:
        modules = list(self.module.modules())
        return all_are_watched() or is_watched(modules) or any(module.training for module in modules)

    def _capture(self, held: Tensor, cache: KVCache) -> Callable[[Tensor], Tensor]:
        graph = torch.cuda.CUDAGraph()
        side = torch.cuda.Stream(held.device)
        side.wait_stream(torch.cuda.current_stream(held.device))
        with torch.cuda.stream(side):  # The libraries must set themselves up before a capture.
            self.forward(held)
            cache.lengths -= 1
        torch.cuda.current_stream(held.device).wait_stream(side)
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            logits = self.forward(held)

        def replay(ids: Tensor) -> Tensor:
            held.copy_(ids)
            graph.replay()
            return logits

        return replay
