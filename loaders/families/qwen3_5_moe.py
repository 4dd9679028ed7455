"""Qwen3.5-MoE in files. They are those of Qwen3.5, with experts."""

from dataclasses import replace

from refzoo.loaders.dialects.expert_tensors import EXPERT_ROWS
from refzoo.loaders.dialects.text.family import TINY_EXPERTS, Family
from refzoo.models import Qwen3_5Moe, Qwen3_5MoeConfig

from . import qwen3_5

DENSE = qwen3_5.FAMILY
FAMILY = Family(
    config=Qwen3_5MoeConfig,
    language_model=Qwen3_5Moe,
    folder=replace(
        DENSE.folder, class_prefix="Qwen3_5Moe", model_types=("qwen3_5_moe_text", "qwen3_5_moe"), has_classifier=False
    ),
    gguf=replace(
        DENSE.gguf,
        architecture="qwen35moe",
        own_keys={"shared_expert_intermediate_size": "expert_shared_feed_forward_length"},
    ),
    block_rows=lambda config: {**qwen3_5.block_rows(config), **EXPERT_ROWS},
    final_norm_row=DENSE.final_norm_row,
    tiny=Qwen3_5MoeConfig(**vars(DENSE.tiny), **TINY_EXPERTS, shared_expert_intermediate_size=96),
)
