"""A suite's models: seeded, as small as their purpose allows, and saved in each format that can hold them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

import torch

from refzoo.loaders.families import family_of
from refzoo.loaders.registry import architecture_of
from refzoo.loaders.saving import FLOAT_KINDS
from refzoo.models import CausalLM, DecoderConfig, HeadConfig, ModelConfig, backbone_of

from ..loading import LoadedModel
from ..text.tiny_tokenizer import tiny_text_tokenizer
from ..tiny_models import random_model
from .block_files import write_random_blocks
from .texts import TEMPLATE, WORDS

Config = TypeVar("Config", bound=ModelConfig)
FORMATS = ("gguf", "folder")
# A config takes those of these fields that it has.
SMALL_SIZES: dict[str, object] = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 32,
    "sliding_window": None,  # A GGUF cannot hold one, so a window has a case of its own.
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
    "layer_types": ("linear_attention", "full_attention"),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
# With these, the rows of the matrices are whole blocks of 256 values.
BLOCK_SIZES: dict[str, object] = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "moe_intermediate_size": 256,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class ModelPlan:
    name: str
    config: ModelConfig
    edit: Callable[[CausalLM], None] | None = None
    kind: str = "F32"  # of its matrices


def small_config(config: Config, fills_blocks: bool = False) -> Config:
    """A registry's tiny config, made smaller still, since a suite has dozens of models."""
    if isinstance(config, HeadConfig):
        return cast(Config, replace(config, backbone=small_config(config.backbone)))
    if not isinstance(config, DecoderConfig):
        return config
    sizes = SMALL_SIZES | BLOCK_SIZES if fills_blocks else dict(SMALL_SIZES)
    if fills_blocks and "layer_types" not in vars(config):
        sizes["num_hidden_layers"] = 1  # All layers are of one kind.
    if family_of(config).gguf.needs_even_heads and not fills_blocks:
        sizes["head_dim"] = 16
    own = {name: size for name, size in sizes.items() if name in vars(config)}
    return replace(config, **own)  # type: ignore[arg-type]


def write_model(plan: ModelPlan, folder: Path, seed: int) -> dict[str, Path]:
    """The file or folder for each format. Where there are two, they hold the same numbers."""
    model = _built(plan, seed)
    paths = {"gguf": folder / f"{plan.name}.gguf", "folder": folder / plan.name}
    if not _fits_a_gguf(plan.config):
        del paths["gguf"]
    if plan.kind not in FLOAT_KINDS or (plan.kind != "F32" and not isinstance(plan.config, DecoderConfig)):
        del paths["folder"]
    has_random_blocks = plan.kind not in FLOAT_KINDS and isinstance(plan.config, DecoderConfig)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LongRoPE's long factors")  # The case's golden records its context.
        for path in paths.values():
            model.save(path, "F32" if has_random_blocks else plan.kind)
    if has_random_blocks:
        write_random_blocks(paths["gguf"], plan.kind, seed)
    return paths


def _fits_a_gguf(config: ModelConfig) -> bool:
    """A file with a setting that llama.cpp leaves out would fail every port that follows it."""
    backbone = backbone_of(config)
    if backbone and family_of(backbone).gguf.not_applied(backbone):
        return False
    return not architecture_of(config).lost_in_gguf(config)


@torch.no_grad()
def _built(plan: ModelPlan, seed: int) -> LoadedModel:
    model = random_model(plan.config, seed)
    if isinstance(plan.config, DecoderConfig):
        model.tokenizer = tiny_text_tokenizer(WORDS)
        model.tokenizer.chat_template = TEMPLATE
    if plan.edit:
        plan.edit(cast(CausalLM, model.module))
    if plan.kind in ("F16", "BF16"):  # A folder rounds its vectors too, and a GGUF does not.
        for weight in model.module.parameters():
            weight.copy_(weight.half() if plan.kind == "F16" else weight.bfloat16())
    return model
