"""The fused forms of attention layers, blocks and whole models, for one token a row."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from refzoo.models import CausalLM, Decoder, Llama, Mistral, Qwen2, Qwen3_5Moe, Qwen3Moe, cohere_asr, qwen3, qwen3_5
from refzoo.ops import FeedForward, GatedDeltaNet, LayerState, Placement, Rope

from .delta_net import gated_delta_net
from .experts import feed_forward
from .fusion import Fusion

# These are x + mixer(norm(x)) and then x + mlp(norm(x)), with the same names for those parts.
BLOCKS = (qwen3.Block, qwen3_5.Block)


class Stream(NamedTuple):
    """What a text backbone's blocks work on."""

    x: Tensor  # the residual stream, which a block adds to in place
    cos: Tensor  # [B, pairs]
    sin: Tensor


def language_model(fusion: Fusion, module: CausalLM) -> None:
    backbone = fusion.exact(module.model, Decoder)
    rope = fusion.exact(backbone.rope, Rope)
    width = backbone.config.hidden_size
    pairs = (rope.config.width or rope.head_dim) // 2
    stream = Stream(fusion.buffer("stream", width), fusion.buffer("cos", pairs), fusion.buffer("sin", pairs))
    for block, state in zip(backbone.layers, backbone.states(fusion.cache), strict=True):
        pre_norm_block(fusion, block, stream, state)
    fusion.logits = fusion.linear(module.lm_head, fusion.rms_norm(backbone.norm, stream.x, width), "logits")

    def start(ids: Tensor, placement: Placement) -> None:
        """The embedding and the angles are cheap, and so come from the modules."""
        stream.x.copy_(backbone.embed_tokens(ids)[:, 0])
        rotation = rope(placement.positions)
        stream.cos.copy_(rotation.cos[:, 0, 0])
        stream.sin.copy_(rotation.sin[:, 0, 0])

    fusion.start = start


def pre_norm_block(fusion: Fusion, module: nn.Module, stream: Stream, state: LayerState | None) -> None:
    x = stream.x
    width = x.shape[1]
    block = fusion.exact(module, *BLOCKS)
    part = block.get_submodule
    mixer = part("linear_attn" if isinstance(block, qwen3_5.Block) and not block.attends else "self_attn")
    normed = fusion.rms_norm(part("input_layernorm"), x, width)
    if isinstance(mixer, GatedDeltaNet):
        gated_delta_net(fusion, mixer, normed, state, residual=x)
    elif isinstance(mixer, qwen3_5.GatedAttention):
        gated_attention(fusion, mixer, normed, stream, state)
    else:
        self_attention(fusion, mixer, normed, stream, state)
    fusion.exact(part("attn_residual"), nn.Identity)
    feed_forward(fusion, part("mlp"), fusion.rms_norm(part("post_attention_layernorm"), x, width), residual=x)


def self_attention(fusion: Fusion, module: nn.Module, x: Tensor, stream: Stream, state: LayerState | None) -> None:
    attention = fusion.exact(module, qwen3.SelfAttention)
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


def gated_attention(fusion: Fusion, module: nn.Module, x: Tensor, stream: Stream, state: LayerState | None) -> None:
    attention = fusion.exact(module, qwen3_5.GatedAttention)
    head_dim = attention.head_dim
    both = fusion.linear(attention.q_proj, x, "q and gate", wait=False)
    k = fusion.linear(attention.k_proj, x, "k", wait=False)
    v = fusion.linear(attention.v_proj, x, "v")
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


def speech_model(fusion: Fusion, module: cohere_asr.CohereAsr, memory: cohere_asr.Memory) -> None:
    decoder = fusion.exact(fusion.exact(module.model, cohere_asr.EncoderDecoder).decoder, cohere_asr.CohereDecoder)
    x = fusion.buffer("stream", decoder.config.hidden_size)
    if memory.mask is None:
        heard_lengths = torch.full((fusion.batch,), memory.layers[0][0].shape[1])
    else:
        heard_lengths = memory.mask[:, 0].sum(1)

    for layer, heard, state in zip(decoder.layers, memory.layers, decoder.states(fusion.cache), strict=True):
        block = fusion.exact(layer, cohere_asr.DecoderBlock)
        own = fusion.exact(block.self_attn, cohere_asr.DecoderSelfAttention)
        normed = fusion.layer_norm(block.input_layernorm, x)
        q = fusion.linear(own.q_proj, normed, "q", wait=False)
        k = fusion.linear(own.k_proj, normed, "k", wait=False)
        v = fusion.linear(own.v_proj, normed, "v")
        fusion.linear(own.o_proj, fusion.attend_to_cache(own.attend, state, q, k, v), residual=x)

        cross = fusion.exact(block.encoder_attn, cohere_asr.DecoderAttention)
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


LANGUAGE_MODELS = (CausalLM, Llama, Mistral, Qwen2, qwen3.Qwen3, Qwen3Moe, qwen3_5.Qwen3_5, Qwen3_5Moe)
MODELS: dict[type[nn.Module], Callable[..., None]] = dict.fromkeys(LANGUAGE_MODELS, language_model)
MODELS[cohere_asr.CohereAsr] = speech_model
