"""`models/qwen3_5.py` for one token a row. Its other mixer is in `delta_net.py`."""

import torch
from torch import Tensor, nn

from refzoo.models.qwen3_5 import Block, GatedAttention, Qwen3_5
from refzoo.ops import LayerState

from ..fusion import Fusion
from ..restated import DIGESTS
from . import BLOCKS, MIXERS, MODELS, Stream
from .decoder import language_model


def gated_attention(
    fusion: Fusion, attention: GatedAttention, x: Tensor, stream: Stream, state: LayerState | None
) -> None:
    head_dim = attention.head_dim
    both = fusion.linear(attention.q_proj, x, "q and gate", wait=False)
    k = fusion.linear(attention.k_proj, x, "k", wait=False)
    v = fusion.linear(attention.v_proj, x, "v")
    fusion.need(both.shape[1] % (2 * head_dim) == 0, attention.q_proj, "does not give whole heads")
    q_channels, gate_channels = torch.arange(both.shape[1]).view(-1, 2, head_dim).unbind(1)
    gate = fusion.gather(both, gate_channels, "attention's gate", wait=False)
    q = fusion.gather(both, q_channels, "q")

    q = fusion.rms_norm(attention.q_norm, q, head_dim, "q_normed", wait=False)
    k = fusion.rms_norm(attention.k_norm, k, head_dim, "k_normed")
    fusion.rotate(attention.q_rope, q, head_dim, stream.cos, stream.sin, wait=False)
    fusion.rotate(attention.k_rope, k, head_dim, stream.cos, stream.sin)
    attended = fusion.attend_to_cache(attention.attend, state, q, k, v)
    fusion.exact(attention.gated, nn.Identity)
    fusion.linear(attention.o_proj, fusion.activate(attention.gate, gate, attended), residual=stream.x)


MIXERS[GatedAttention] = gated_attention
BLOCKS[Block] = lambda block: block.self_attn if block.attends else block.linear_attn
MODELS[Qwen3_5] = language_model
DIGESTS["refzoo.models.qwen3_5"] = "6bb21adfa5387d19"
