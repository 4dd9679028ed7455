"""`models/qwen3.py` for one token a row."""

from torch import Tensor

from refzoo.models.qwen3 import Block, Qwen3, SelfAttention
from refzoo.ops import LayerState

from ..fusion import Fusion
from ..restated import DIGESTS
from . import BLOCKS, MIXERS, MODELS, Stream
from .decoder import language_model


def self_attention(
    fusion: Fusion, attention: SelfAttention, x: Tensor, stream: Stream, state: LayerState | None
) -> None:
    head_dim = attention.head_dim
    q = fusion.linear(attention.q_proj, x, "q", wait=False)
    k = fusion.linear(attention.k_proj, x, "k", wait=False)
    v = fusion.linear(attention.v_proj, x, "v")
    if attention.qk_norm:
        q = fusion.rms_norm(attention.q_norm, q, head_dim, "q_normed", wait=False)
        k = fusion.rms_norm(attention.k_norm, k, head_dim, "k_normed")
    fusion.rotate(attention.q_rope, q, head_dim, stream.cos, stream.sin, wait=False)
    fusion.rotate(attention.k_rope, k, head_dim, stream.cos, stream.sin)
    attended = fusion.attend_to_cache(attention.attend, state, q, k, v, attention.window)
    fusion.linear(attention.o_proj, attended, residual=stream.x)


MIXERS[SelfAttention] = self_attention
BLOCKS[Block] = lambda block: block.self_attn
MODELS[Qwen3] = language_model
DIGESTS["refzoo.models.qwen3"] = "e3ea98b23a09bf1b"
