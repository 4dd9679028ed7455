"""Qwen3.5-MoE: the network of `qwen3_5.py`, with a mixture of experts and one shared expert as each feed-forward."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from refzoo.ops import Experts

from .decoder import ExpertsConfig
from .qwen3_5 import Qwen3_5, Qwen3_5Config


@dataclass(frozen=True, kw_only=True)
class Qwen3_5MoeConfig(Qwen3_5Config, ExpertsConfig):
    num_experts: int = 256
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512

    model_type: ClassVar[str] = "qwen3_5_moe"

    def feed_forward(self, layer: int) -> nn.Module:
        return Experts(
            self.hidden_size,
            self.moe_intermediate_size,
            count=self.num_experts,
            used=self.num_experts_per_tok,
            shared_inner=self.shared_expert_intermediate_size,
        )


class Qwen3_5Moe(Qwen3_5):
    """Token ids [B, T] to logits [B, T, V], built from a `Qwen3_5MoeConfig`."""
