"""The Conformer encoder of Cohere Transcribe: a subsampler, then blocks of attention and convolution."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.ops import Attention, FeedForward, LayerNorm
from refzoo.ops.attention import length_mask
from refzoo.ops.devices import brought_to, moved, run_where_it_lies
from refzoo.ops.errors import require
from refzoo.ops.norms import FrozenBatchNorm, at_least_float32

from .parts import Stack

SUBSAMPLING = 8


@dataclass(frozen=True, kw_only=True)
class ConformerConfig:
    hidden_size: int = 1280
    intermediate_size: int = 5120
    num_hidden_layers: int = 48
    num_attention_heads: int = 8
    conv_kernel_size: int = 9
    subsampling_conv_channels: int = 256
    num_mel_bins: int = 128

    def __post_init__(self) -> None:
        width, heads = self.hidden_size, self.num_attention_heads
        require(width % heads == 0 and width % 2 == 0, f"an encoder of width {width} cannot have {heads} heads")
        require(self.conv_kernel_size % 2, f"conv_kernel_size must be odd, not {self.conv_kernel_size}")


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[T, width], with the sine and the cosine of each frequency side by side."""
    exponents = torch.arange(0, width, 2, dtype=positions.dtype, device=positions.device) / width
    angles = positions[:, None] * (1.0 / 10_000**exponents)
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(1)


class Subsampler(nn.Module):
    """Features [B, frames, mels], seen as an image and halved three times, to [B, T, D]."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        channels = config.subsampling_conv_channels
        self.layers = nn.ModuleList([nn.Conv2d(1, channels, 3, stride=2, padding=1), nn.ReLU()])
        for _ in range(2):
            depthwise = nn.Conv2d(channels, channels, 3, stride=2, padding=1, groups=channels)
            self.layers.extend([depthwise, nn.Conv2d(channels, channels, 1), nn.ReLU()])
        self.linear = nn.Linear(channels * (config.num_mel_bins // SUBSAMPLING), config.hidden_size)

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        x = features[:, None]  # [B, channels, frames, mels]
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d) and layer.stride[0] == 2:
                x = x * length_mask(lengths, x.shape[2])[:, None, :, None]  # the kernel reaches into the padding
                lengths = (lengths + 1) // 2
            x = layer(x)
        return self.linear(x.transpose(1, 2).flatten(2))


class RelativePositions(nn.Module):
    """For T frames, the sinusoids of the offsets from T − 1 down to −(T − 1): [1, 2T − 1, D]."""

    def forward(self, x: Tensor) -> Tensor:
        _, frames, width = x.shape
        offsets = torch.arange(frames - 1, -frames, -1, dtype=at_least_float32(x.dtype), device=x.device)
        return sinusoids(offsets, width).to(x.dtype)[None]


class RelativeAttention(nn.Module):
    """score(i, j) = ((qᵢ + u) · kⱼ + (qᵢ + v) · p[i − j]) / √Dh."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.relative_k_proj = nn.Linear(width, width, bias=False)
        self.bias_u = nn.Parameter(torch.zeros(heads, width // heads))
        self.bias_v = nn.Parameter(torch.zeros(heads, width // heads))
        self.attend = Attention((width // heads) ** -0.5)
        self.o_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, offsets: Tensor, valid: Tensor) -> Tensor:
        heads = self.bias_u.shape
        q, k, v = (project(x).unflatten(-1, heads) for project in (self.q_proj, self.k_proj, self.v_proj))
        p = self.relative_k_proj(offsets)[0].unflatten(-1, heads)
        by_offset = torch.einsum("bihd,ohd->bhio", q + self.bias_v, p)  # [B, H, T, 2T − 1]
        frame = torch.arange(x.shape[1], device=x.device)
        row_of_offset = len(frame) - 1 - frame[:, None] + frame  # [i, j]
        bias = by_offset.gather(-1, row_of_offset.expand(*by_offset.shape[:2], -1, -1)) * self.attend.scale
        return self.o_proj(self.attend(q + self.bias_u, k, v, valid[:, None], bias))


class Convolution(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        width, kernel = config.hidden_size, config.conv_kernel_size
        self.pointwise_conv1 = nn.Conv1d(width, 2 * width, 1)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width)
        self.norm = FrozenBatchNorm(width)
        self.activation = nn.SiLU()
        self.pointwise_conv2 = nn.Conv1d(width, width, 1)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        x = F.glu(self.pointwise_conv1(x.mT), 1).masked_fill(~valid[:, None], 0)  # [B, D, T]
        return self.pointwise_conv2(self.activation(self.norm(self.depthwise_conv(x)))).mT


class ConformerBlock(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.norm_feed_forward1 = LayerNorm(width)
        self.feed_forward1 = FeedForward(width, inner, "silu", ("linear1", "linear2"))
        self.norm_self_att = LayerNorm(width)
        self.self_attn = RelativeAttention(config)
        self.norm_conv = LayerNorm(width)
        self.conv = Convolution(config)
        self.norm_feed_forward2 = LayerNorm(width)
        self.feed_forward2 = FeedForward(width, inner, "silu", ("linear1", "linear2"))
        self.norm_out = LayerNorm(width)

    def forward(self, x: Tensor, offsets: Tensor, valid: Tensor) -> Tensor:
        x = x + 0.5 * self.feed_forward1(self.norm_feed_forward1(x))
        x = x + self.self_attn(self.norm_self_att(x), offsets, valid)
        x = x + self.conv(self.norm_conv(x), valid)
        x = x + 0.5 * self.feed_forward2(self.norm_feed_forward2(x))
        return self.norm_out(x)


class Conformer(Stack):
    """Features [B, frames, mels] to states [B, T, D]. A row of n valid frames has ⌈n / 8⌉ valid states."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.subsampling = Subsampler(config)
        self.encode_positions = RelativePositions()
        self.layers = nn.ModuleList(ConformerBlock(config) for _ in range(config.num_hidden_layers))

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is None:
            lengths = torch.full(features.shape[:1], features.shape[1], device=features.device)
        x = run_where_it_lies(self.subsampling, features, lengths)
        offsets, valid = self.encode_positions(x), valid_states(lengths, x.shape[1])
        for block in self.layers:
            x = brought_to(block, x)
            offsets, valid = brought_to(block, offsets), valid.to(x.device)
            x = block(x, offsets, valid)
        return moved(x, features.device)


def valid_states(frames: Tensor, size: int) -> Tensor:
    """[B, size]: which encoder states come from a row's own `frames` [B], and not from padding."""
    return length_mask((frames + SUBSAMPLING - 1) // SUBSAMPLING, size)
