"""Translates a decoder's modules into one program for a decode step, which then runs with no Python in between.

Each method restates one module's forward for a single token. `FusedStep` checks the result against the modules.
"""

from typing import Any

import torch
from torch import Tensor, nn

from refzoo.models.cohere_asr import Memory
from refzoo.ops import KVCache, RMSNorm

from .dense import Linear
from .packed import PackedLinear
from .program import Op, Program


class Unfusable(Exception):
    """The model has a part that only the modules can run."""


def _plain(tensor: Tensor | None) -> Tensor | None:
    if tensor is not None and not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()):
        raise Unfusable
    return tensor


class Fusion:
    """`stream` [B, D] is the residual stream. `start` fills it, and the program turns it into `logits`."""

    def __init__(self, cache: KVCache) -> None:
        self.program, self.cache, self.batch = Program(), cache, len(cache.lengths)
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self.logits = torch.empty(0)

    def __call__(self, ids: Tensor) -> Tensor:
        self.start(ids, self.cache.claim(1))
        self.program.run()
        return self.logits.clone()

    def start(self, ids: Tensor, positions: Tensor) -> None:
        raise NotImplementedError

    def buffer(self, name: str, width: int) -> Tensor:
        """Layers reuse them, so they stay in the processor's cache."""
        if (name, width) not in self._buffers:
            self._buffers[name, width] = torch.empty(self.batch, width, dtype=torch.float32)
        return self._buffers[name, width]

    def linear(
        self, layer: Any, x: Tensor, name: str = "", residual: Tensor | None = None, wait: bool = True
    ) -> Tensor:
        descriptor: list[Any]
        if type(layer) in (nn.Linear, Linear):
            kind, descriptor = "F32", [_plain(layer.weight), 0, 0, *layer.weight.shape]
        elif type(layer) is PackedLinear and layer.matrix.descriptor:
            kind, descriptor = layer.matrix.kind, layer.matrix.descriptor
        else:
            raise Unfusable
        if descriptor[4] != x.shape[1] or (residual is not None and descriptor[3] != residual.shape[1]):
            raise Unfusable
        y = self.buffer(name, descriptor[3])
        self.program.product(kind, descriptor, x, y, _plain(layer.bias), residual, wait)
        return y

    def norm(self, norm: Any, x: Tensor, name: str = "normed", wait: bool = True) -> Tensor:
        if type(norm) is not (RMSNorm if getattr(norm, "bias", None) is None else nn.LayerNorm):
            raise Unfusable
        y, width, bias = self.buffer(name, x.shape[1]), len(norm.weight), getattr(norm, "bias", None)
        self.program.add(
            Op.NORM, x, y, x.numel() // width, width, _plain(norm.weight), _plain(bias), float(norm.eps), wait=wait
        )
        return y

    def activate(self, activation: nn.Module, x: Tensor, partner: Tensor | None = None) -> Tensor:
        if type(activation) not in (nn.SiLU, nn.ReLU):
            raise Unfusable
        self.program.add(Op.ACTIVATE, x, x.numel(), partner, type(activation) is nn.SiLU)
        return x

    def attend(self, attention: Any, q: Tensor, keys: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
        _, _, shared, size = keys.shape
        if (
            keys.stride() != values.stride()
            or keys.stride(3) != 1
            or keys.dtype != torch.float32
            or len(keys) != self.batch
        ):
            raise Unfusable
        out, sizes = self.buffer("attended", q.shape[1]), (self.batch, q.shape[1] // size, shared, size)
        self.program.add(Op.ATTEND, q, out, *sizes, float(attention.scale), lengths, keys, values, *keys.stride()[:3])
        return out

    def attend_to_cache(self, attention: Any, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self.cache.keys[layer], self.cache.values[layer]
        for x, held in ((k, keys), (v, values)):
            self.program.add(
                Op.STORE, x, self.batch, *held.shape[2:], self.cache.lengths, held, *held.stride()[:3], wait=x is v
            )
        return self.attend(attention, q, keys, values, self.cache.lengths)

    def queries_keys_values(self, attention: Any, x: Tensor) -> list[Tensor]:
        return [self.linear(getattr(attention, f"{part}_proj"), x, part, wait=part == "v") for part in "qkv"]


class TextFusion(Fusion):
    def __init__(self, module: Any, cache: KVCache) -> None:
        super().__init__(cache)
        self.backbone, config = module.model, module.config
        if config.rope.pairing != "half":
            raise Unfusable
        pairs = (config.rope.width or config.head_dim) // 2
        self.stream = x = self.buffer("stream", config.hidden_size)
        self.cos, self.sin = self.buffer("cos", pairs), self.buffer("sin", pairs)
        for block in self.backbone.layers:
            attention, mlp = block.self_attn, block.mlp
            q, k, v = self.queries_keys_values(attention, self.norm(block.input_layernorm, x))
            if attention.qk_norm:
                q, k = (
                    self.norm(attention.q_norm, q, "q_normed", wait=False),
                    self.norm(attention.k_norm, k, "k_normed"),
                )
            for turned in (q, k):
                heads = turned.shape[1] // config.head_dim
                self.program.add(
                    Op.ROTATE, turned, self.batch, heads, config.head_dim, pairs, self.cos, self.sin, wait=turned is k
                )
            self.linear(attention.o_proj, self.attend_to_cache(attention.attend, attention.layer, q, k, v), residual=x)
            normed = self.norm(block.post_attention_layernorm, x)
            gate, up = self.linear(mlp.gate_proj, normed, "gate", wait=False), self.linear(mlp.up_proj, normed, "up")
            self.linear(mlp.down_proj, self.activate(mlp.act_fn, gate, up), residual=x)
        self.logits = self.linear(module.lm_head, self.norm(self.backbone.norm, x), "logits")

    def start(self, ids: Tensor, positions: Tensor) -> None:
        rotation = self.backbone.rope(positions)
        self.cos.copy_(rotation.cos[:, 0, 0])
        self.sin.copy_(rotation.sin[:, 0, 0])
        self.stream.copy_(self.backbone.embed_tokens(ids)[:, 0])


class SpeechFusion(Fusion):
    def __init__(self, module: Any, cache: KVCache, memory: Memory) -> None:
        super().__init__(cache)
        self.decoder = module.model.decoder
        self.stream = x = self.buffer("stream", module.config.hidden_size)
        states = memory.layers[0][0].shape[1]
        valid = torch.full((self.batch,), states) if memory.mask is None else memory.mask[:, 0].sum(1)
        for block, (keys, values) in zip(self.decoder.layers, memory.layers, strict=True):
            own, cross, mlp = block.self_attn, block.encoder_attn, block.mlp
            q, k, v = self.queries_keys_values(own, self.norm(block.input_layernorm, x))
            self.linear(own.o_proj, self.attend_to_cache(own.attend, block.layer, q, k, v), residual=x)
            q = self.linear(cross.q_proj, self.norm(block.post_attention_layernorm, x), "q")
            self.linear(cross.o_proj, self.attend(cross.attend, q, keys, values, valid), residual=x)
            inner = self.linear(mlp.fc1, self.norm(block.final_layernorm, x), "inner")
            self.linear(mlp.fc2, self.activate(mlp.activation, inner), residual=x)
        self.logits = self.linear(module.proj_out, self.norm(self.decoder.norm, x), "logits")

    def start(self, ids: Tensor, positions: Tensor) -> None:
        decoder = self.decoder
        self.stream.copy_(decoder.embedding_layernorm(decoder.embed_tokens(ids) + decoder.pos_emb(positions))[:, 0])


FUSIONS: dict[str, Any] = {"qwen3": TextFusion, "llama": TextFusion, "cohere_asr": SpeechFusion}
