"""Qwen3-MoE: the network of `qwen3.py`, with a mixture of experts as the feed-forward of all layers or of some."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import nn

from refzoo.ops import Experts

from .decoder import ExpertsConfig
from .qwen3 import Qwen3, Qwen3Config


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(Qwen3Config, ExpertsConfig):
    norm_topk_prob: bool = False  # whether the chosen experts' weights are scaled to sum to 1
    decoder_sparse_step: int = 1  # Only every so many layers have experts.
    mlp_only_layers: tuple[int, ...] = ()  # These have none either.

    model_type: ClassVar[str] = "qwen3_moe"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "mlp_only_layers", tuple(self.mlp_only_layers))

    def with_layers(self, count: int) -> Self:
        dense = tuple(layer for layer in range(count) if layer % self.num_hidden_layers in self.mlp_only_layers)
        return replace(super().with_layers(count), mlp_only_layers=dense)

    def is_sparse(self, layer: int) -> bool:
        return (layer + 1) % self.decoder_sparse_step == 0 and layer not in self.mlp_only_layers

    def feed_forward(self, layer: int) -> nn.Module:
        if not self.is_sparse(layer):
            return super().feed_forward(layer)
        return Experts(
            self.hidden_size,
            self.moe_intermediate_size,
            count=self.num_experts,
            used=self.num_experts_per_tok,
            normalise=self.norm_topk_prob,
        )


class Qwen3Moe(Qwen3):
    """Token ids [B, T] to logits [B, T, V], built from a `Qwen3MoeConfig`."""
