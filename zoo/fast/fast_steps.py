"""Faster steps for the generation loop. Each gives way to the modules whenever someone watches or changes them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from refzoo.ops import KVCache

from ..extras import has_extra
from ..steps import CachedStep


def is_watched(modules: Sequence[nn.Module]) -> bool:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return any(m._forward_hooks or m._forward_pre_hooks or m.training or "forward" in m.__dict__ for m in modules)


def _parts(modules: Sequence[nn.Module]) -> list[int]:
    return [id(part) for module in modules for held in (module._parameters, module._modules) for part in held.values()]


class FusedStep(CachedStep):
    """On the CPU in float32: each step after the prompt is one call into compiled code."""

    _fusion: Any = None
    _made_for: object = None  # the cache's buffers and the model's parts, which the fusion points into
    _modules: Sequence[nn.Module] = ()

    def extend(self, ids: Tensor, cache: KVCache) -> Tensor:
        self._modules = self._modules or list(self.module.modules())
        if is_watched(self._modules) or torch.is_autocast_enabled("cpu") or cache.span == cache.capacity:
            return super().extend(ids, cache)
        if self._made_for != (cache.capacity, _parts(self._modules)):
            self._modules = list(self.module.modules())
            self._made_for = cache.capacity, _parts(self._modules)
            return self._both_ways(ids, cache)
        return self._fusion(ids) if self._fusion else super().extend(ids, cache)

    def _both_ways(self, ids: Tensor, cache: KVCache) -> Tensor:
        """A fusion cannot know how a researcher has edited the model, so it is kept only if its first step agrees."""
        from .fusing import FUSIONS, Unfusable

        try:
            fusion, lengths = (
                FUSIONS[self.module.config.model_type](self.module, cache, **self.bound),
                cache.lengths.tolist(),
            )
        except (Unfusable, KeyError, AttributeError):
            self._fusion = None
            return super().extend(ids, cache)
        fused = fusion(ids)
        cache.rewind(lengths)
        logits = super().extend(ids, cache)
        agrees = fused.shape == logits.shape and (fused - logits).square().sum() <= 1e-10 * logits.square().sum()
        self._fusion = fusion if agrees else None
        return logits


class GraphStep(CachedStep):
    """A cache of fixed size, and on CUDA the step as a graph that the host launches several times before it waits."""

    def __init__(self, module: Any, lengths: Sequence[int], new_tokens: int, **bound: Any) -> None:
        super().__init__(module, lengths, **bound)
        self.new_tokens, self._modules = new_tokens, list(module.modules())
        self.steps_ahead = 1 if is_watched(self._modules) else 8  # a hook should not see steps past the end token
        self._weights = [weight.detach() for weight in module.parameters()]  # the graph reads their memory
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
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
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
