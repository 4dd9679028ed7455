"""Qwen3: a pre-norm decoder with grouped-query attention, a norm on each query and key head, RoPE and SwiGLU."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from refzoo.ops import Attention, GatedFeedForward, KVCache, RMSNorm, Rope, RopeConfig, Rotate
from refzoo.ops.cache import place
from refzoo.ops.errors import require
from refzoo.ops.rope import Rotation


@dataclass(frozen=True, kw_only=True)
class Qwen3Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 32_768
    rms_norm_eps: float = 1e-6
    rope: RopeConfig = RopeConfig(base=1_000_000.0)
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    model_type: ClassVar[str] = "qwen3"
    qk_norm: ClassVar[bool] = True

    def __post_init__(self) -> None:
        heads, shared = self.num_attention_heads, self.num_key_value_heads
        require(heads % shared == 0, f"{heads} attention heads cannot share {shared} key/value heads evenly")

    @property
    def context(self) -> int:
        """The longest sequence. Configs that turn YaRN on often leave `max_position_embeddings` as it was."""
        yarn = self.rope.yarn
        return max(self.max_position_embeddings, int(yarn.factor * yarn.original_context) if yarn else 0)


class SelfAttention(nn.Module):
    def __init__(self, config: Qwen3Config, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim, self.qk_norm = layer, config.head_dim, config.qk_norm
        width, bias = config.hidden_size, config.attention_bias
        self.q_proj = nn.Linear(width, config.num_attention_heads * config.head_dim, bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * config.head_dim, bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * config.head_dim, bias)
        if config.qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
            self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        self.q_rope = Rotate(config.rope.pairing)
        self.k_rope = Rotate(config.rope.pairing)
        self.attend = Attention(config.head_dim**-0.5, config.attention_dropout)
        self.o_proj = nn.Linear(config.num_attention_heads * config.head_dim, width, bias)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor, cache: KVCache | None) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_dim)  # [B, T, H or K, Dh]
        q, k, v = self.q_proj(x).view(heads), self.k_proj(x).view(heads), self.v_proj(x).view(heads)
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.q_rope(q, rotation), self.k_rope(k, rotation)
        if cache is not None:
            k, v = cache.write(self.layer, k, v)
        return self.o_proj(self.attend(q, k, v, mask))


class Block(nn.Module):
    def __init__(self, config: Qwen3Config, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, layer)
        self.attn_residual = nn.Identity()  # names the stream between the two halves
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedFeedForward(config.hidden_size, config.intermediate_size, config.mlp_bias)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor, cache: KVCache | None) -> Tensor:
        x = self.attn_residual(x + self.self_attn(self.input_layernorm(x), rotation, mask, cache))
        return x + self.mlp(self.post_attention_layernorm(x))


class Backbone(nn.Module):
    """Token ids [B, T] to hidden states [B, T, D]. `refzoo.ops.cache.place` explains positions and mask."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.rope = Rope(config.rope, config.head_dim)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None, cache: KVCache | None = None
    ) -> Tensor:
        positions, mask = place(ids, positions, mask, cache)
        x = self.embed_tokens(ids)
        rotation = self.rope(positions, x.dtype)
        for block in self.layers:
            x = block(x, rotation, mask, cache)
        return self.norm(x)

    def new_cache(self, batch: int, capacity: int, static: bool = False) -> KVCache:
        config, like = self.config, self.norm.weight
        shape = (config.num_hidden_layers, batch, capacity, config.num_key_value_heads, config.head_dim)
        return KVCache(*shape, like.dtype, like.device, static)


class Qwen3(nn.Module):
    """Token ids [B, T] to logits [B, T, V]; with `keep` [B, R], to the logits of those R tokens a row."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self.config = config
        self.model = Backbone(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: KVCache | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        hidden = self.model(ids, positions, mask, cache)
        return self.lm_head(hidden if keep is None else torch.take_along_dim(hidden, keep[..., None], 1))

    def new_cache(self, batch: int, capacity: int, static: bool = False) -> KVCache:
        return self.model.new_cache(batch, capacity, static)
