"""`models/qwen3.py` for one token a row."""

from torch import nn

from refzoo.models.qwen3 import Block, Qwen3, SelfAttention
from refzoo.ops import LayerState

from ..fusion import Fusion
from ..restated import DIGESTS
from . import BLOCKS, MODELS, Stream
from .decoder import language_model
from .experts import feed_forward


def block(fusion: Fusion, module: Block, stream: Stream, state: LayerState | None) -> None:
    x, cos, sin = stream
    width = x.shape[1]
    attention = fusion.exact(module.self_attn, SelfAttention)
    head_dim = attention.head_dim

    normed = fusion.rms_norm(module.input_layernorm, x, width)
    q = fusion.linear(attention.q_proj, normed, "q", wait=False)
    k = fusion.linear(attention.k_proj, normed, "k", wait=False)
    v = fusion.linear(attention.v_proj, normed, "v")
    if attention.qk_norm:
        q = fusion.rms_norm(attention.q_norm, q, head_dim, "q_normed", wait=False)
        k = fusion.rms_norm(attention.k_norm, k, head_dim, "k_normed")
    fusion.rotate(attention.q_rope, q, head_dim, cos, sin, wait=False)
    fusion.rotate(attention.k_rope, k, head_dim, cos, sin)
    attended = fusion.attend_to_cache(attention.attend, state, q, k, v, attention.window)
    fusion.linear(attention.o_proj, attended, residual=x)
    fusion.exact(module.attn_residual, nn.Identity)
    feed_forward(fusion, module.mlp, fusion.rms_norm(module.post_attention_layernorm, x, width), residual=x)


BLOCKS[Block] = block
MODELS[Qwen3] = language_model
DIGESTS["refzoo.models.qwen3"] = "e3ea98b23a09bf1b"
