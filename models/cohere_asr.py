"""Cohere Transcribe: log-mel features, a Conformer encoder, and a pre-norm decoder that attends to it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn

from refzoo.ops import Attention, FeedForward, KeysValues, KVCache, LayerNorm, LogMel, Mixer, Placement
from refzoo.ops.cache import place
from refzoo.ops.devices import brought_to, run_where_it_lies
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.log_mel import HOP
from refzoo.ops.norms import at_least_float32

from .conformer import Conformer, ConformerConfig, sinusoids, valid_states
from .parts import CausalStack, token_grid

LANGUAGES = ("en", "fr", "de", "es", "it", "pt", "nl", "pl", "el", "ar", "ja", "zh", "vi", "ko")


@dataclass(frozen=True, kw_only=True)
class CohereAsrConfig:
    """The sizes at this level are the decoder's. The defaults are the published model's."""

    vocab_size: int = 16_384
    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    max_position_embeddings: int = 1024
    hidden_act: str = "relu"
    tie_word_embeddings: bool = True
    encoder: ConformerConfig | None = ConformerConfig()  # None builds the decoder alone
    dither: float = 1e-5
    languages: tuple[str, ...] = LANGUAGES

    model_type: ClassVar[str] = "cohere_asr"

    def __post_init__(self) -> None:
        width, heads = self.hidden_size, self.num_attention_heads
        require(width % heads == 0 and width % 2 == 0, f"a decoder of width {width} cannot have {heads} heads")


class Memory(NamedTuple):
    """Encoder states as the decoder reads them, at every step of a transcript."""

    layers: list[tuple[Tensor, Tensor]]  # each block's keys and values, [B, S, H, Dh]
    mask: Tensor | None  # [B, 1, S]


class DecoderAttention(nn.Module):
    """Self- or cross-attention, by where the keys and values come from."""

    def __init__(self, config: CohereAsrConfig) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.heads = (heads, width // heads)
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.attend = Attention((width // heads) ** -0.5)
        self.o_proj = nn.Linear(width, width)

    def keys_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        return self.k_proj(source).unflatten(-1, self.heads), self.v_proj(source).unflatten(-1, self.heads)

    def forward(self, x: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return self.o_proj(self.attend(self.q_proj(x).unflatten(-1, self.heads), k, v, mask))


class DecoderSelfAttention(DecoderAttention, Mixer):
    obeys_masks = True

    def new_state(self, batch: int, capacity: int, dtype: torch.dtype) -> KeysValues:
        device = next(self.parameters()).device
        return KeysValues(batch, capacity, *self.heads, dtype, device)


class DecoderBlock(nn.Module):
    def __init__(self, config: CohereAsrConfig) -> None:
        super().__init__()
        self.input_layernorm = LayerNorm(config.hidden_size)
        self.self_attn = DecoderSelfAttention(config)
        self.post_attention_layernorm = LayerNorm(config.hidden_size)
        self.encoder_attn = DecoderAttention(config)
        self.final_layernorm = LayerNorm(config.hidden_size)
        self.mlp = FeedForward(config.hidden_size, config.intermediate_size, config.hidden_act)

    def forward(
        self,
        x: Tensor,
        heard: tuple[Tensor, Tensor],
        heard_mask: Tensor | None,
        placement: Placement,
        state: KeysValues | None,
    ) -> Tensor:
        """`heard` is this block's keys and values of the encoder's states."""
        normed = self.input_layernorm(x)
        k, v = self.self_attn.keys_values(normed)
        if state is not None:
            k, v = state.extend(k, v, placement)
        x = x + self.self_attn(normed, k, v, placement.mask())
        x = x + self.encoder_attn(self.post_attention_layernorm(x), *heard, heard_mask)
        return x + self.mlp(self.final_layernorm(x))


class CohereDecoder(CausalStack):
    """Token ids [B, T] and encoder states [B, S, D], already at this width, to hidden states [B, T, D]."""

    norm: LayerNorm

    def __init__(self, config: CohereAsrConfig) -> None:
        super().__init__()
        self.config = config
        width, positions = config.hidden_size, config.max_position_embeddings
        if config.encoder:  # `CohereAsr.encode` applies it; it stands here because transformers names it so
            self.proj = nn.Linear(config.encoder.hidden_size, width)
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.pos_emb = nn.Embedding(positions, width)
        self.embedding_layernorm = LayerNorm(width)
        self.layers = nn.ModuleList(DecoderBlock(config) for _ in range(config.num_hidden_layers))
        self.norm = LayerNorm(width)
        if not self.pos_emb.weight.is_meta:  # a checkpoint brings its own, rounded, table
            self.pos_emb.weight.data.copy_(sinusoids(torch.arange(float(positions)), width) / math.sqrt(width))

    def remember(self, states: Tensor, valid: Tensor | None = None) -> Memory:
        """Projects the cross keys and values once. `valid` [B, S] marks the states that are not padding."""
        blocks = cast(Iterable[DecoderBlock], self.layers)
        layers = [block.encoder_attn.keys_values(brought_to(block, states)) for block in blocks]
        return Memory(layers, None if valid is None else valid[:, None])

    def forward(
        self,
        ids: Tensor,
        memory: Tensor | Memory,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: KVCache | None = None,
        lengths: Tensor | None = None,
    ) -> Tensor:
        if isinstance(memory, Tensor):
            memory = self.remember(memory)
        states = self.states(cache)
        placement = place(token_grid(ids, self.config.hidden_size), positions, mask, cache, lengths)
        x = ids if ids.is_floating_point() else run_where_it_lies(self.embed_tokens, ids)
        x = x + run_where_it_lies(self.pos_emb, placement.positions).to(x.device)
        x = run_where_it_lies(self.embedding_layernorm, x)
        for block, heard, state in zip(self.layers, memory.layers, states, strict=True):
            x = brought_to(block, x)
            placement = placement.to(x.device)
            heard_mask = None if memory.mask is None else memory.mask.to(x.device)
            x = block(x, heard, heard_mask, placement, state)
        return self.norm(brought_to(self.norm, x)).to(ids.device)


class EncoderDecoder(nn.Module):
    """Holds the two halves under the names that transformers gives them. Calling it runs the decoder."""

    def __init__(self, config: CohereAsrConfig) -> None:
        super().__init__()
        if config.encoder:
            self.encoder = Conformer(config.encoder)
        self.decoder = CohereDecoder(config)

    def forward(self, ids: Tensor, memory: Tensor | Memory, *placement: Tensor | KVCache | None) -> Tensor:
        return self.decoder(ids, memory, *placement)


class CohereAsr(nn.Module):
    """`encode` turns samples into a memory. The forward turns ids [B, T] and that memory into logits [B, T, V]."""

    def __init__(self, config: CohereAsrConfig) -> None:
        super().__init__()
        self.config = config
        if config.encoder:
            self.front_end = LogMel(config.encoder.num_mel_bins, config.dither)
        self.model = EncoderDecoder(config)
        self.proj_out = nn.Linear(config.hidden_size, config.vocab_size)
        if config.tie_word_embeddings:
            self.proj_out.weight = self.model.decoder.embed_tokens.weight

    def encode(self, samples: Tensor, lengths: Tensor | None = None, dither: bool = True) -> Memory:
        """Mono 16 kHz samples [B, N], of which each row has `lengths` [B]."""
        if not self.config.encoder:
            raise RefzooError("this model has no encoder, so it cannot take audio; load it without encoder=False")
        if lengths is None:
            lengths = torch.full(samples.shape[:1], samples.shape[1], device=samples.device)
        dtype = self.model.decoder.norm.weight.dtype
        features = self.front_end(samples.to(at_least_float32(dtype)), lengths, dither)
        return self.encode_features(features.to(dtype), lengths // HOP)

    def encode_features(self, features: Tensor, frames: Tensor) -> Memory:
        """Log-mel features [B, frames, mels], of which each row has `frames` [B]."""
        states = run_where_it_lies(self.model.decoder.proj, self.model.encoder(features, frames))
        return self.model.decoder.remember(states, valid_states(frames, states.shape[1]))

    def forward(
        self,
        ids: Tensor,
        memory: Tensor | Memory,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: KVCache | None = None,
        keep: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> Tensor:
        hidden = self.model(ids, memory, positions, mask, cache, lengths)
        kept = hidden if keep is None else torch.take_along_dim(hidden, keep[..., None], 1)
        return run_where_it_lies(self.proj_out, kept)

    def new_cache(self, batch: int, capacity: int, static: bool = False) -> KVCache:
        return self.model.decoder.new_cache(batch, capacity, static)
