"""The decoder of `models/cohere_asr.py` for one token a row."""

import torch
from torch import Tensor

from refzoo.models.cohere_asr import (
    CohereAsr,
    CohereDecoder,
    DecoderAttention,
    DecoderBlock,
    DecoderSelfAttention,
    EncoderDecoder,
    Memory,
)
from refzoo.ops import FeedForward, Placement

from ..fusion import Fusion
from ..restated import DIGESTS
from . import MODELS


def speech_model(fusion: Fusion, module: CohereAsr, memory: Memory) -> None:
    decoder = fusion.exact(fusion.exact(module.model, EncoderDecoder).decoder, CohereDecoder)
    x = fusion.buffer("stream", decoder.config.hidden_size)
    if memory.mask is None:
        heard_lengths = torch.full((fusion.batch,), memory.layers[0][0].shape[1])
    else:
        heard_lengths = memory.mask[:, 0].sum(1)

    for layer, heard, state in zip(decoder.layers, memory.layers, decoder.states(fusion.cache), strict=True):
        block = fusion.exact(layer, DecoderBlock)
        own = fusion.exact(block.self_attn, DecoderSelfAttention)
        normed = fusion.layer_norm(block.input_layernorm, x)
        q = fusion.linear(own.q_proj, normed, "q", wait=False)
        k = fusion.linear(own.k_proj, normed, "k", wait=False)
        v = fusion.linear(own.v_proj, normed, "v")
        fusion.linear(own.o_proj, fusion.attend_to_cache(own.attend, state, q, k, v), residual=x)

        cross = fusion.exact(block.encoder_attn, DecoderAttention)
        q = fusion.linear(cross.q_proj, fusion.layer_norm(block.post_attention_layernorm, x), "q")
        fusion.linear(cross.o_proj, fusion.attend(cross.attend, q, *heard, heard_lengths), residual=x)

        mlp = fusion.exact(block.mlp, FeedForward)
        fusion.need(len(mlp) == 3, mlp, f"has {len(mlp)} parts")
        widen, activation, narrow = mlp
        inner = fusion.linear(widen, fusion.layer_norm(block.final_layernorm, x), "inner")
        fusion.linear(narrow, fusion.activate(activation, inner), residual=x)
    fusion.logits = fusion.linear(module.proj_out, fusion.layer_norm(decoder.norm, x), "logits")

    def start(ids: Tensor, placement: Placement) -> None:
        x.copy_(decoder.embedding_layernorm(decoder.embed_tokens(ids) + decoder.pos_emb(placement.positions))[:, 0])

    fusion.start = start


MODELS[CohereAsr] = speech_model
DIGESTS["refzoo.models.cohere_asr"] = "57b2ce9c5fcfb413"
