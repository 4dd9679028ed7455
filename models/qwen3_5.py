"""Qwen3.5: a pre-norm decoder in which most layers mix tokens by a Gated DeltaNet, and the rest by gated attention."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from refzoo.ops import (
    Attention,
    GatedDeltaNet,
    KeysValues,
    LayerState,
    Mixer,
    OffsetRMSNorm,
    Placement,
    RopeConfig,
    Rotate,
    attend_placed,
)
from refzoo.ops.errors import require
from refzoo.ops.rope import Rotation

from .decoder import CausalLM, DecoderConfig

LINEAR, FULL = "linear_attention", "full_attention"


def every_nth_attends(layers: int, interval: int = 4) -> tuple[str, ...]:
    return tuple(LINEAR if (layer + 1) % interval else FULL for layer in range(layers))


@dataclass(frozen=True, kw_only=True)
class Qwen3_5Config(DecoderConfig):
    head_dim: int = 256
    max_position_embeddings: int = 32_768
    rope: RopeConfig = RopeConfig(base=10_000_000.0, width=64)  # It rotates only a quarter of each head.
    layer_types: tuple[str, ...] = ()  # By default every fourth layer attends.
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4

    model_type: ClassVar[str] = "qwen3_5"

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = self.num_hidden_layers
        object.__setattr__(self, "layer_types", tuple(self.layer_types) or every_nth_attends(layers))
        fits = len(self.layer_types) == layers and all(kind in (LINEAR, FULL) for kind in self.layer_types)
        require(fits, f"layer_types must say {LINEAR} or {FULL} for each of the {layers} layers")
        heads, shared = self.linear_num_value_heads, self.linear_num_key_heads
        require(heads % shared == 0, f"{heads} linear value heads cannot share {shared} key heads evenly")

    def with_layers(self, count: int) -> Self:
        return replace(self, num_hidden_layers=count, layer_types=(self.layer_types * count)[:count])

    def block(self, layer: int) -> nn.Module:
        return Block(self, layer)

    def final_norm(self) -> nn.Module:
        return OffsetRMSNorm(self.hidden_size, self.rms_norm_eps)


class GatedAttention(Mixer):
    obeys_masks = True

    def __init__(self, config: Qwen3_5Config) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.shared_heads = config.num_key_value_heads
        width, bias = config.hidden_size, config.attention_bias
        self.q_proj = nn.Linear(width, config.num_attention_heads * 2 * config.head_dim, bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * config.head_dim, bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * config.head_dim, bias)
        self.q_norm = OffsetRMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = OffsetRMSNorm(config.head_dim, config.rms_norm_eps)
        self.q_rope = Rotate(config.rope.pairing)
        self.k_rope = Rotate(config.rope.pairing)
        self.attend = Attention(config.head_dim**-0.5, config.attention_dropout)
        self.gate = nn.Sigmoid()
        self.gated = nn.Identity()  # This names the product.
        self.o_proj = nn.Linear(config.num_attention_heads * config.head_dim, width, bias)

    def new_state(self, batch: int, capacity: int, dtype: torch.dtype) -> KeysValues:
        device = next(self.parameters()).device
        return KeysValues(batch, capacity, self.shared_heads, self.head_dim, dtype, device)

    def forward(self, x: Tensor, rotation: Rotation, placement: Placement, state: KeysValues | None) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_dim)  # [B, T, H or K, Dh]
        # Each head has its query, and then its gate.
        q, gate = self.q_proj(x).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        k, v = self.k_proj(x).view(heads), self.v_proj(x).view(heads)
        q, k = self.q_rope(self.q_norm(q), rotation), self.k_rope(self.k_norm(k), rotation)
        if state is not None:
            k, v = state.extend(k, v, placement)
        attended = attend_placed(self.attend, q, k, v, placement)
        return self.o_proj(self.gated(attended * self.gate(gate.flatten(2))))


class Block(nn.Module):
    def __init__(self, config: Qwen3_5Config, layer: int) -> None:
        super().__init__()
        self.attends = config.layer_types[layer] == FULL
        self.input_layernorm = OffsetRMSNorm(config.hidden_size, config.rms_norm_eps)
        if self.attends:
            self.self_attn = GatedAttention(config)
        else:
            self.linear_attn = GatedDeltaNet(
                config.hidden_size,
                key_heads=config.linear_num_key_heads,
                value_heads=config.linear_num_value_heads,
                key_dim=config.linear_key_head_dim,
                value_dim=config.linear_value_head_dim,
                taps=config.linear_conv_kernel_dim,
                eps=config.rms_norm_eps,
            )
        self.attn_residual = nn.Identity()  # This names the residual stream after the mixer.
        self.post_attention_layernorm = OffsetRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = config.feed_forward(layer)

    def forward(self, x: Tensor, rotation: Rotation, placement: Placement, state: LayerState | None) -> Tensor:
        normed = self.input_layernorm(x)
        if self.attends:
            x = self.attn_residual(x + self.self_attn(normed, rotation, placement, state))
        else:
            x = self.attn_residual(x + self.linear_attn(normed, placement, state))
        return x + self.mlp(self.post_attention_layernorm(x))


class Qwen3_5(CausalLM):
    """Token ids [B, T] to logits [B, T, V], built from a `Qwen3_5Config`."""
