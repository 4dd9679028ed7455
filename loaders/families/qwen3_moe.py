"""Qwen3-MoE in files."""

from dataclasses import dataclass
from typing import Any

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.dialects.expert_tensors import EXPERT_ROWS
from refzoo.loaders.dialects.text.family import TINY_EXPERTS, TINY_SIZES, Family
from refzoo.loaders.dialects.text.folder_keys import FolderKeys, WindowRules
from refzoo.loaders.dialects.text.gguf_keys import BLOCK_ROWS, GgufKeys
from refzoo.models import DecoderConfig, Qwen3Moe, Qwen3MoeConfig


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeGguf(GgufKeys):
    """There is no key for the routing or for dense layers: llama.cpp always normalises, in every layer."""

    def own_fields(self, keys: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        return {"norm_topk_prob": True}

    def own_field_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {}

    def lost_maths(self, config: DecoderConfig) -> list[str]:
        assert isinstance(config, Qwen3MoeConfig)
        lost = super().lost_maths(config)
        if not config.norm_topk_prob:
            lost.append("routing weights that are not normalised (norm_topk_prob is false)")
        if not all(map(config.is_sparse, range(config.num_hidden_layers))):
            lost.append("dense layers among the sparse ones")
        return lost


FAMILY = Family(
    config=Qwen3MoeConfig,
    language_model=Qwen3Moe,
    folder=FolderKeys(
        class_prefix="Qwen3Moe", windows=WindowRules(has_switch=True, by_layer=False), ignored=("mlp_bias",)
    ),
    gguf=Qwen3MoeGguf(architecture="qwen3moe", applies_biases=False, applies_rope_factors=False),
    block_rows=lambda config: BLOCK_ROWS | EXPERT_ROWS,
    tiny=Qwen3MoeConfig(**TINY_SIZES, **TINY_EXPERTS, norm_topk_prob=True),
)
