"""What all text models share: the loop over their blocks, and the head that predicts the next token."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from refzoo.ops import GatedFeedForward, KVCache, RMSNorm, Rope, RopeConfig
from refzoo.ops.cache import place
from refzoo.ops.devices import brought_to, run_where_it_lies
from refzoo.ops.errors import RefzooError, require

from .parts import CausalStack, token_grid

MOST_EXPERTS = 2**17  # in all layers together; each is a module, which takes time to build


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
    chosen_context: int | None = None  # `with_context` sets this. No file stores it.

    model_type: ClassVar[str]

    def __post_init__(self) -> None:
        heads, shared = self.num_attention_heads, self.num_key_value_heads
        require(heads % shared == 0, f"{heads} attention heads cannot share {shared} key/value heads evenly")

    @property
    def longest_context(self) -> int:
        """The most that can be chosen. Configs that turn YaRN on often leave `max_position_embeddings` as it was."""
        yarn = self.rope.yarn
        return max(self.max_position_embeddings, int(yarn.factor * yarn.original_context) if yarn else 0)

    @property
    def context(self) -> int:
        """The longest sequence. LongRoPE's short factors serve only the original length."""
        context = self.chosen_context or self.longest_context
        longrope = self.rope.longrope
        return min(context, longrope.original_context) if longrope and not longrope.is_long else context

    def with_context(self, tokens: int) -> Self:
        """The config for sequences of up to `tokens`. With LongRoPE, that chooses the factors for every length."""
        require(tokens <= self.longest_context, f"context is {tokens:,}, past the model's {self.longest_context:,}")
        rope = self.rope
        if rope.longrope:
            rope = replace(rope, longrope=replace(rope.longrope, is_long=tokens > rope.longrope.original_context))
        return replace(self, rope=rope, chosen_context=tokens)

    def with_layers(self, count: int) -> Self:
        """The config with `count` layers. A family whose layers differ repeats their pattern."""
        return replace(self, num_hidden_layers=count)

    def embedding(self) -> nn.Embedding:
        """A family that scales its embeddings gives a subclass whose forward does so."""
        return nn.Embedding(self.vocab_size, self.hidden_size)

    def block(self, layer: int) -> nn.Module:
        """A new block, whose forward takes x [B, T, D], a `Rotation`, a `Placement` and its state or None."""
        raise NotImplementedError

    def feed_forward(self, layer: int) -> nn.Module:
        return GatedFeedForward(self.hidden_size, self.intermediate_size, self.mlp_bias)

    def final_norm(self) -> nn.Module:
        return RMSNorm(self.hidden_size, self.rms_norm_eps)


@dataclass(frozen=True, kw_only=True)
class WindowedConfig(DecoderConfig):
    """For a family whose attention can be held to the latest `sliding_window` positions, a token's own included."""

    sliding_window: int | None = None
    full_layers: tuple[int, ...] = ()  # These have no window.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.sliding_window is None or self.sliding_window > 0, "sliding_window must be positive, or None")
        full = tuple(sorted(set(self.full_layers)))
        layers = self.num_hidden_layers
        require(all(0 <= layer < layers for layer in full), f"full_layers must be from 0 to {layers - 1}")
        # A model with no window in any layer has one config, however it was spelt.
        has_window = self.sliding_window is not None and len(full) < layers
        object.__setattr__(self, "sliding_window", self.sliding_window if has_window else None)
        object.__setattr__(self, "full_layers", full if has_window else ())

    def with_layers(self, count: int) -> Self:
        full = tuple(layer for layer in range(count) if layer % self.num_hidden_layers in self.full_layers)
        return replace(self, num_hidden_layers=count, full_layers=full)

    def window(self, layer: int) -> int | None:
        return None if layer in self.full_layers else self.sliding_window


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(DecoderConfig):
    """For a family whose `feed_forward` gives `Experts`."""

    num_experts: int = 128
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768  # an expert's width; `intermediate_size` is that of a dense layer
    router_aux_loss_coef: float = 0.001  # the weight of the balance loss in training

    def __post_init__(self) -> None:
        super().__post_init__()
        experts, used = self.num_experts, self.num_experts_per_tok
        require(0 < used <= experts, f"a token cannot use {used} of {experts} experts")
        require(experts * self.num_hidden_layers <= MOST_EXPERTS, f"the config has over {MOST_EXPERTS:,} experts")
        require(self.router_aux_loss_coef >= 0, "router_aux_loss_coef cannot be negative")


class Decoder(CausalStack):
    """The backbone: token ids [B, T] to hidden states [B, T, D]. `refzoo.ops.cache.place` explains the rest.

    Embeddings [B, T, D] may stand in place of the ids, here and in every model that is built on this. Wherever the
    layers are, the result is on the device of the ids.
    """

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = config.embedding()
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
        placement = place(token_grid(ids, self.config.hidden_size), positions, mask, cache, lengths)
        x = ids if ids.is_floating_point() else self.embed_tokens(brought_to(self.embed_tokens, ids))
        rotation = self.rope(placement.positions, x.dtype)
        for block, state in zip(self.layers, states, strict=True):
            x = brought_to(block, x)
            rotation, placement = rotation.to(x.device), placement.to(x.device)
            x = block(x, rotation, placement, state)
        return self.norm(brought_to(self.norm, x)).to(ids.device)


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
        kept = hidden if keep is None else torch.take_along_dim(hidden, keep[..., None], 1)
        return run_where_it_lies(self.lm_head, kept)

    def new_cache(self, batch: int, capacity: int, static: bool = False) -> KVCache:
        return self.model.new_cache(batch, capacity, static)
