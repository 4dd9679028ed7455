"""What all text models share: the loop over their blocks, and the head that predicts the next token."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from refzoo.ops import KVCache, RMSNorm, Rope, RopeConfig
from refzoo.ops.cache import place
from refzoo.ops.errors import RefzooError, require

from .parts import CausalStack


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A family's config adds its own fields, its `model_type` and its `block`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope: RopeConfig = RopeConfig()
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    model_type: ClassVar[str]

    def __post_init__(self) -> None:
        heads, shared = self.num_attention_heads, self.num_key_value_heads
        require(heads % shared == 0, f"{heads} attention heads cannot share {shared} key/value heads evenly")

    @property
    def context(self) -> int:
        """The longest sequence. Configs that turn YaRN on often leave `max_position_embeddings` as it was."""
        yarn = self.rope.yarn
        return max(self.max_position_embeddings, int(yarn.factor * yarn.original_context) if yarn else 0)

    def block(self, layer: int) -> nn.Module:
        """A new block, whose forward takes x [B, T, D], a `Rotation`, a `Placement` and its state or None."""
        raise NotImplementedError

    def final_norm(self) -> nn.Module:
        return RMSNorm(self.hidden_size, self.rms_norm_eps)


class Decoder(CausalStack):
    """The backbone: token ids [B, T] to hidden states [B, T, D]. `refzoo.ops.cache.place` explains the rest."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.rope = Rope(config.rope, config.head_dim)
        self.layers = nn.ModuleList(config.block(layer) for layer in range(config.num_hidden_layers))
        self.norm = config.final_norm()

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: KVCache | None = None,
        lengths: Tensor | None = None,
    ) -> Tensor:
        if mask is not None and mask.ndim == 3 and not self.obeys_masks:
            raise RefzooError("a mask [B, T, S] cannot hide a token from this model's recurrent layers; use cache.copy")
        states = self.states(cache)
        placement = place(ids, positions, mask, cache, lengths)
        x = self.embed_tokens(ids)
        rotation = self.rope(placement.positions, x.dtype)
        for block, state in zip(self.layers, states, strict=True):
            x = block(x, rotation, placement, state)
        return self.norm(x)


class CausalLM(nn.Module):
    """Token ids [B, T] to logits [B, T, V]; with `keep` [B, R], to the logits of those R tokens a row."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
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
        lengths: Tensor | None = None,
    ) -> Tensor:
        hidden = self.model(ids, positions, mask, cache, lengths)
        return self.lm_head(hidden if keep is None else torch.take_along_dim(hidden, keep[..., None], 1))

    def new_cache(self, batch: int, capacity: int, static: bool = False) -> KVCache:
        return self.model.new_cache(batch, capacity, static)
