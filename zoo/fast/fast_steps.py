"""Faster steps for the generation loop. Each gives way to the modules whenever someone watches or changes them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from refzoo.ops import KVCache

from ..extras import has_extra
from ..steps import CachedStep

# For each model, whether the fused step agreed with the modules, by the code that they had then.
_agreement: WeakKeyDictionary[nn.Module, dict[object, bool]] = WeakKeyDictionary()


def is_watched(modules: Sequence[nn.Module]) -> bool:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return any(m._forward_hooks or m._forward_pre_hooks or m.training or "forward" in m.__dict__ for m in modules)


class FusedStep(CachedStep):
    """On the CPU in float32: each step after the prompt is one call into compiled code."""

    _fusion: Any = None
    _capacity = 0  # of the cache that the fusion points into

    def extend(self, ids: Tensor, cache: KVCache) -> Tensor:
        if not self._capacity:
            self._modules = list(self.module.modules())
        if is_watched(self._modules) or torch.is_autocast_enabled("cpu") or cache.span == cache.capacity:
            return super().extend(ids, cache)
        if self._capacity != cache.capacity:
            self._capacity, self._fusion = cache.capacity, self._checked_fusion(ids, cache)
        return self._fusion(ids) if self._fusion else super().extend(ids, cache)

    def _checked_fusion(self, ids: Tensor, cache: KVCache) -> Any:
        """A fusion cannot know of an edit to a model's code, so each new code is first run both ways."""
        from .fusing import FUSIONS, Unfusable

        known = _agreement.setdefault(self.module, {})
        code = tuple(type(module).forward for module in self._modules)
        with suppress(Unfusable, KeyError, AttributeError):
            fusion = FUSIONS[self.module.config.model_type](self.module, cache, **self.bound)
            if code not in known:
                lengths, results = cache.lengths.tolist(), []
                for run in (fusion, lambda ids: CachedStep.extend(self, ids, cache)):
                    results.append(run(ids).double())
                    cache.rewind(lengths)
                known[code] = bool((results[0] - results[1]).square().sum() <= 1e-10 * results[1].square().sum())
            return fusion if known[code] else None
        return None


class GraphStep(CachedStep):
    """A cache of fixed size, and on CUDA the step as a graph that the host launches several times before it waits."""

    steps_ahead = 8

    def __init__(self, module: Any, lengths: Sequence[int], new_tokens: int, **bound: Any) -> None:
        super().__init__(module, lengths, **bound)
        self.new_tokens, self._modules = new_tokens, list(module.modules())
        self._replay: Callable[[Tensor], Tensor] | None = None

    def new_cache(self, batch: int, prompt: int) -> KVCache:
        return self.module.new_cache(batch, prompt + self.new_tokens, static=True)

    def forward(self, ids: Tensor) -> Tensor:
        """It has no data-dependent branch and reads nothing back, so it can be captured or compiled whole."""
        return self.module(ids, cache=self.cache, **self.bound)[:, -1]

    def extend(self, ids: Tensor, cache: KVCache) -> Tensor:
        if not ids.is_cuda or is_watched(self._modules):
            return self.forward(ids)
        self._replay = self._replay or self._capture(ids.clone(), cache)
        return self._replay(ids)

    def _capture(self, held: Tensor, cache: KVCache) -> Callable[[Tensor], Tensor]:
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(held.device)
        side.wait_stream(torch.cuda.current_stream(held.device))
        with torch.cuda.stream(side):  # the libraries must set themselves up before a capture
            self.forward(held)
            cache.lengths -= 1
        torch.cuda.current_stream(held.device).wait_stream(side)
        with torch.cuda.graph(graph, stream=side):
            logits = self.forward(held)

        def replay(ids: Tensor) -> Tensor:
            held.copy_(ids)
            graph.replay()
            return logits

        return replay


def choose_step(model: Any, lengths: Sequence[int], new_tokens: int, **bound: Any) -> CachedStep:
    if model.cuda_graph:
        return GraphStep(model.module, lengths, new_tokens, **bound)
    fusable = model.fused and model.device.type == "cpu" and model.dtype == torch.float32 and has_extra("fast")
    return (FusedStep if fusable else CachedStep)(model.module, lengths, **bound)
