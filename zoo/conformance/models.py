"""A suite's models: seeded, as small as their purpose allows, and saved in each format that can hold them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

import torch

from refzoo.loaders.containers.json_files import read_json, write_json
from refzoo.loaders.families import family_of
from refzoo.loaders.registry import architecture_of
from refzoo.loaders.saving import FLOAT_KINDS
from refzoo.loading import LoadedModel
from refzoo.models import CausalLM, DecoderConfig, HeadConfig, ModelConfig
from refzoo.tiny_models import random_model
from refzoo.tiny_tokenizers import trained_tokenizer

from .block_files import write_random_blocks
from .texts import TEMPLATE, WORDS

Config = TypeVar("Config", bound=ModelConfig)
FORMATS = ("gguf", "folder")
TEXT_PART = "_text"  # transformers ends the `model_type` of such a part with this.
# A config takes those of these fields that it has.
SMALL_SIZES: dict[str, object] = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "head_dim": 32,
    "sliding_window": None,  # A GGUF cannot hold one, so a window has a case of its own.
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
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
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class ModelPlan:
    name: str
    config: ModelConfig
    edit: Callable[[CausalLM], None] | None = None
    kind: str = "F32"  # of its matrices
    has_random_blocks: bool = False  # Otherwise they are quantised.


def small_config(config: Config, fills_blocks: bool = False) -> Config:
    """A registry's tiny config, made smaller still, since a suite has dozens of models."""
    if isinstance(config, HeadConfig):
        return cast(Config, replace(config, backbone=small_config(config.backbone)))
    if not isinstance(config, DecoderConfig):
        return config
    sizes = SMALL_SIZES | BLOCK_SIZES if fills_blocks else dict(SMALL_SIZES)
    if family_of(config).gguf.needs_even_heads and not fills_blocks:
        sizes["head_dim"] = 16
    own = {name: size for name, size in sizes.items() if name in vars(config)}
    shallow = shallowest(config) if fills_blocks else config.with_layers(2)
    return cast(Config, replace(shallow, **own))  # type: ignore[arg-type]


def shallowest(config: DecoderConfig) -> DecoderConfig:
    """With one layer, or two where they are of different kinds."""
    layers_are_alike = config.with_layers(1).with_layers(2) == config.with_layers(2)
    return config.with_layers(1 if layers_are_alike else 2)


def formats_of(plan: ModelPlan) -> list[str]:
    """A GGUF with a setting that llama.cpp leaves out would fail every port that follows it."""
    fits = {
        "gguf": not architecture_of(plan.config).lost_in_gguf(plan.config),
        "folder": plan.kind == "F32" or (plan.kind in FLOAT_KINDS and isinstance(plan.config, DecoderConfig)),
    }
    return [name for name in FORMATS if fits[name]]


def write_model(plan: ModelPlan, folder: Path, seed: int) -> dict[str, Path]:
    """The file or folder for each format. Where there are two, they hold the same numbers."""
    model = _built(plan, seed)
    paths = {"gguf": folder / f"{plan.name}.gguf", "folder": folder / plan.name}
    paths = {name: paths[name] for name in formats_of(plan)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LongRoPE's long factors")  # The case's golden records its context.
        for path in paths.values():
            model.save(path, "F32" if plan.has_random_blocks else plan.kind)
    if plan.has_random_blocks:
        write_random_blocks(paths["gguf"], plan.kind, seed)
    if "folder" in paths and isinstance(plan.config, DecoderConfig):
        _nest_text_config(paths["folder"] / "config.json")
    return paths


def _nest_text_config(path: Path) -> None:
    """The text model of a multimodal family is only published inside the whole, and other programs know only that."""
    text = read_json(path)
    if text["model_type"].endswith(TEXT_PART):
        outer = {key: text[key] for key in ("architectures", "tie_word_embeddings")}
        write_json(path, outer | {"model_type": text["model_type"].removesuffix(TEXT_PART), "text_config": text})


@torch.no_grad()
def _built(plan: ModelPlan, seed: int) -> LoadedModel:
    model = random_model(plan.config, seed)
    if isinstance(plan.config, DecoderConfig):
        model.tokenizer = trained_tokenizer(WORDS)
        model.tokenizer.chat_template = TEMPLATE
    if plan.edit:
        plan.edit(cast(CausalLM, model.module))
    if plan.kind in ("F16", "BF16"):  # A folder rounds its vectors too, and a GGUF does not.
        for weight in model.module.parameters():
            weight.copy_(weight.half() if plan.kind == "F16" else weight.bfloat16())
    return model
