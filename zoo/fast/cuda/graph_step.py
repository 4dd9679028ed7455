"""The decode step as a CUDA graph."""

import warnings
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from refzoo.loaders.wrappers import unwrapped
from refzoo.models import Decodable, ModelModule
from refzoo.ops import Experts, KVCache
from refzoo.ops.watching import all_are_watched, is_watched
from refzoo.steps import PREFILL_TOKENS, CachedStep

from ..packed import Packed
from ..snapshot import Snapshot

STEPS_AHEAD = 8


class GraphStep(CachedStep):
    """A cache of fixed size, and on CUDA the step as a graph that the host launches several times before it waits."""

    def __init__(self, module: Decodable, lengths: Sequence[int], new_tokens: int, **bound: object) -> None:
        super().__init__(module, lengths, PREFILL_TOKENS, **bound)
        self.new_tokens = new_tokens
        self.steps_ahead = 1 if self._is_disturbed() else STEPS_AHEAD  # A hook must see no step past the end token.
        self._has_given_way = False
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
        self._replay = None
        if self._gives_way(cache) or not ids.is_cuda or self._is_disturbed():
            return self.forward(ids)
        held = ids.clone()
        side = self._warm_up(held, cache)
        if self._gives_way(cache):  # The warm-up has checked the packed kernels.
            return self.forward(ids)
        self._replay = self._capture(held, side)
        self._snapshot = Snapshot(self.module)
        return self._replay(ids)

    def _gives_way(self, cache: KVCache) -> bool:
        """Once it has, it does so for the rest of the generation."""
        if not self._has_given_way and (reason := self._obstacle(cache)):
            self._has_given_way = True
            family = cast(ModelModule, unwrapped(self.module)).config.model_type
            warnings.warn(f"cuda_graph gives way to the modules: {reason} ({family})", stacklevel=2)
        return self._has_given_way

    def _obstacle(self, cache: KVCache) -> str | None:
        if not cache.can_rewind:
            return "a recurrent layer's state cannot rewind"  # A capture needs one step that is then taken back.
        modules = list(self.module.modules())
        if any(isinstance(module, Experts) for module in modules):
            return "each token runs other experts"  # A graph would replay those that the captured token chose.
        if len({weight.device for weight in self.module.parameters()}) > 1:
            return 'the model lies on several devices, and a graph needs it whole on one, as with device="cuda"'
        matrices = [module.matrix for module in modules if isinstance(module, Packed)]
        if plain := sorted({matrix.kind for matrix in matrices if not matrix.fits_a_graph}):
            return f"no CUDA kernel serves the packed {', '.join(plain)}"
        return None

    def _is_disturbed(self) -> bool:
        modules = list(self.module.modules())
        return all_are_watched() or is_watched(modules) or any(module.training for module in modules)

    def _warm_up(self, held: Tensor, cache: KVCache) -> torch.cuda.Stream:
        """Takes a step and takes it back, since libraries must set themselves up on the stream that is captured."""
        side = torch.cuda.Stream(held.device)
        side.wait_stream(torch.cuda.current_stream(held.device))
        with torch.cuda.stream(side):
            self.forward(held)
            cache.lengths -= 1
        torch.cuda.current_stream(held.device).wait_stream(side)
        return side

    def _capture(self, held: Tensor, side: torch.cuda.Stream) -> Callable[[Tensor], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            logits = self.forward(held)

        def replay(ids: Tensor) -> Tensor:
            held.copy_(ids)
            graph.replay()
            return logits

        return replay
