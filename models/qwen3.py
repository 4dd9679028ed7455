"""Qwen3: a pre-norm decoder with grouped-query attention, a norm on each query and key head, RoPE and SwiGLU."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from refzoo.ops import Attention, KeysValues, Mixer, Placement, RMSNorm, RopeConfig, Rotate, attend_placed
from refzoo.ops.rope import Rotation

from .decoder import CausalLM, WindowedConfig


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(WindowedConfig):
    max_position_embeddings: int = 32_768
    rope: RopeConfig = RopeConfig(base=1_000_000.0)

    model_type: ClassVar[str] = "qwen3"
    qk_norm: ClassVar[bool] = True
    qkv_bias: ClassVar[bool] = False  # whether Q, K and V have biases without `attention_bias`

    def block(self, layer: int) -> nn.Module:
        return Block(self, layer)


class SelfAttention(Mixer):
    obeys_masks = True

    def __init__(self, config: Qwen3Config, window: int | None = None) -> None:
        super().__init__()
        self.window = window
        self.head_dim = config.head_dim
        self.shared_heads = config.num_key_value_heads
        self.qk_norm = config.qk_norm
        width = config.hidden_size
        bias = config.attention_bias or config.qkv_bias
        self.q_proj = nn.Linear(width, config.num_attention_heads * config.head_dim, bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * config.head_dim, bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * config.head_dim, bias)
        if config.qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
            self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        self.q_rope = Rotate(config.rope.pairing)
        self.k_rope = Rotate(config.rope.pairing)
        self.attend = Attention(config.head_dim**-0.5, config.attention_dropout)
        self.o_proj = nn.Linear(config.num_attention_heads * config.head_dim, width, config.attention_bias)

    def new_state(self, batch: int, capacity: int, dtype: torch.dtype) -> KeysValues:
        device = next(self.parameters()).device
        return KeysValues(batch, capacity, self.shared_heads, self.head_dim, dtype, device)

    def forward(self, x: Tensor, rotation: Rotation, placement: Placement, state: KeysValues | None) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_dim)  # [B, T, H or K, Dh]
        q, k, v = self.q_proj(x).view(heads), self.k_proj(x).view(heads), self.v_proj(x).view(heads)
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.q_rope(q, rotation), self.k_rope(k, rotation)
        if state is not None:
            k, v = state.extend(k, v, placement)
        return self.o_proj(attend_placed(self.attend, q, k, v, placement, self.window))


class Block(nn.Module):
    def __init__(self, config: Qwen3Config, layer: int = 0) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, config.window(layer))
        self.attn_residual = nn.Identity()  # This names the residual stream after the mixer.
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = config.feed_forward(layer)

    def forward(self, x: Tensor, rotation: Rotation, placement: Placement, state: KeysValues | None) -> Tensor:
        x = self.attn_residual(x + self.self_attn(self.input_layernorm(x), rotation, placement, state))
        return x + self.mlp(self.post_attention_layernorm(x))


class Qwen3(CausalLM):
    """Token ids [B, T] to logits [B, T, V], built from a `Qwen3Config`."""
