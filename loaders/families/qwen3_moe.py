"""Qwen3-MoE in files."""

from dataclasses import dataclass
from typing import Any

from refzoo.models import DecoderConfig, Qwen3Moe, Qwen3MoeConfig
from refzoo.ops.errors import require

from ..containers.settings import Settings
from ..dialects.expert_tensors import EXPERT_ROWS
from ..dialects.folder_keys import FolderKeys
from ..dialects.folder_windows import WindowRules
from ..dialects.gguf_keys import BLOCK_ROWS, GgufKeys
from .family import TINY_EXPERTS, TINY_SIZES, Family


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeFolder(FolderKeys):
    def own_fields(self, settings: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        are_numbers = all(type(layer) is int for layer in settings.get("mlp_only_layers", list, []))
        require(are_numbers, "mlp_only_layers must be a list of layers' numbers")
        return super().own_fields(settings, kind)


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
    folder=Qwen3MoeFolder(
        class_prefix="Qwen3Moe", windows=WindowRules(has_switch=True, by_layer=False), ignored=("mlp_bias",)
    ),
    gguf=Qwen3MoeGguf(architecture="qwen3moe", applies_biases=False, applies_rope_factors=False),
    block_rows=lambda config: BLOCK_ROWS | EXPERT_ROWS,
    tiny=Qwen3MoeConfig(**TINY_SIZES, **TINY_EXPERTS, norm_topk_prob=True),
)
