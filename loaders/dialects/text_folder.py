"""Qwen3 and Llama as transformers saves them. The tensor names are ours."""

import math
import warnings
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from refzoo.models import LlamaConfig, Qwen3Config
from refzoo.ops import Llama3Scaling, RopeConfig, Yarn
from refzoo.ops.errors import RefzooError, require

from ..checkpoint import Checkpoint, Export, Weights
from ..folder_writer import dtype_name, own_section, read_own_metadata, write_weights
from ..folders import Folder
from ..json_files import write_json
from ..settings import Settings
from ..tokenizer import token_id_settings, write_tokenizer
from .refusals import CLASSIFIER, LONGROPE, SLIDING_WINDOW, refuse_model_type

CONFIGS = {config.model_type: config for config in (Qwen3Config, LlamaConfig)}
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# Keys by which relatives of these models change the maths, each with the value that changes nothing.
NEUTRAL = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "query_pre_attn_scalar": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "logit_scale": 1,
    "clip_qkv": None,
    "no_rope_layers": [],
    "num_experts": 0,
    "num_local_experts": 0,
}

PARTIAL_ROTATION = (
    "transformers turns whole heads in this architecture, whatever partial_rotary_factor says; refzoo applies it"
)
SAMPLING = {
    "temperature": "sampling.temp",
    "top_k": "sampling.top_k",
    "top_p": "sampling.top_p",
    "min_p": "sampling.min_p",
    "repetition_penalty": "sampling.penalty_repeat",
}


def recognise(folder: Folder) -> bool:
    with folder.settings("config.json") as settings:
        return settings.get("model_type", str, "") in CONFIGS


def read(folder: Folder) -> Checkpoint:
    with folder.settings("config.json") as settings:
        config, metadata = read_config(settings), read_own_metadata(settings)
    with folder.settings("generation_config.json", optional=True) as generation:  # unused here, but kept for a save
        sampled = generation.values if generation.values.get("do_sample") else {}
        metadata |= {ours: sampled[key] for key, ours in SAMPLING.items() if key in sampled}

    def weights() -> Weights:
        stored = {name: tensor for name, tensor in folder.tensors().items() if not name.endswith("rotary_emb.inv_freq")}
        bare = "embed_tokens.weight" in stored  # a backbone saved without its head
        return Weights(stored, lambda name: name.removeprefix("model.") if bare else name)

    return Checkpoint(folder, config, weights, metadata)


def read_config(settings: Settings) -> Qwen3Config:
    model_type = settings.get("model_type", str)
    if model_type not in CONFIGS:
        raise refuse_model_type(model_type)
    for name in settings.texts("architectures", []):
        require(not name.endswith(("Classification", "QuestionAnswering")), f"{name} has {CLASSIFIER}")
    settings.expect(NEUTRAL)
    _refuse_sliding_window(settings, model_type)

    sizes = {key: settings.size(key) for key in SIZES}
    heads, kind = sizes["num_attention_heads"], CONFIGS[model_type]
    head_dim = settings.size("head_dim", 128 if model_type == "qwen3" else sizes["hidden_size"] // heads)
    context = settings.size("max_position_embeddings", kind.max_position_embeddings)
    dropout = settings.number("attention_dropout", 0.0, above=-math.inf)
    require(0 <= dropout < 1, f"attention_dropout must be from 0 to below 1, not {dropout}")
    return kind(
        **sizes,
        num_key_value_heads=settings.size("num_key_value_heads", heads),
        head_dim=head_dim,
        max_position_embeddings=context,
        rms_norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope=_read_rope(settings, head_dim, context),
        attention_bias=settings.get("attention_bias", bool, False),
        attention_dropout=dropout,
        mlp_bias=settings.get("mlp_bias", bool, False),
        tie_word_embeddings=settings.get("tie_word_embeddings", bool, False),
    )


def _refuse_sliding_window(settings: Settings, model_type: str) -> None:
    other = set(settings.texts("layer_types", [])) - {"full_attention"}
    require(not other, f"layer_types has {', '.join(sorted(other))}: {SLIDING_WINDOW}")
    has_window = "sliding_window" in settings or (model_type == "qwen3" and "sliding_window" not in settings.nulls)
    switched_on = has_window and settings.get("use_sliding_window", bool, model_type != "qwen3")
    require(not switched_on, f"use_sliding_window or sliding_window is set: {SLIDING_WINDOW}")


def _read_rope(settings: Settings, head_dim: int, context: int) -> RopeConfig:
    # As in transformers, the older `rope_scaling` wins, and top-level keys fill its gaps.
    rope = settings.section("rope_scaling" if settings.raw("rope_scaling", {}) else "rope_parameters")
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    base = 10_000.0
    for place in (settings.section("rope_parameters"), settings, rope):
        base = place.number("rope_theta", base)
    width = int(head_dim * rope.number("partial_rotary_factor", settings.number("partial_rotary_factor", 1.0)) + 1e-9)
    require(width > 0, "partial_rotary_factor leaves no channel to turn")
    if width != head_dim:
        warnings.warn(PARTIAL_ROTATION, stacklevel=2)
    key = "original_max_position_embeddings"
    original = settings.size(key, rope.size(key, context))
    config = RopeConfig(base=base, width=None if width == head_dim else width)
    if kind == "linear":
        config = replace(config, scale=1 / rope.number("factor"))
    elif kind == "llama3":
        limits = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        config = replace(config, llama3=Llama3Scaling(rope.number("factor"), original, *limits))
    elif kind == "yarn":
        config = replace(config, yarn=_read_yarn(rope, original, context))
    elif kind in ("longrope", "su"):
        raise RefzooError(f"{rope.prefix}rope_type = {kind}: {LONGROPE}")
    elif kind != "default":
        raise RefzooError(f"{rope.prefix}rope_type = {kind} is not supported; default, linear, llama3 and yarn are")
    else:
        rope.expect({"factor": 1})
    rope.refuse_unread(harmless=("finetuned",))
    return config


def _read_yarn(rope: Settings, original: int, context: int) -> Yarn:
    factor = rope.number("factor", context / original)
    above, below = (rope.number(key, 0.0, above=-1) for key in ("mscale", "mscale_all_dim"))
    magnitude = None
    if "attention_factor" in rope:
        magnitude = rope.number("attention_factor")
    elif above and below and factor > 1:
        magnitude = (0.1 * above * math.log(factor) + 1) / (0.1 * below * math.log(factor) + 1)
    betas = rope.number("beta_fast", 32.0), rope.number("beta_slow", 1.0)
    return Yarn(factor, original, *betas, rope.get("truncate", bool, True), magnitude)


def write(export: Export, root: Path) -> None:
    ids = token_id_settings(export.tokenizer)
    write_json(
        root / "config.json",
        config_keys(export.config, "ForCausalLM") | ids | {"dtype": dtype_name(export)} | own_section(export),
    )
    sampling = {key: export.metadata[ours] for key, ours in SAMPLING.items() if ours in export.metadata}
    write_json(root / "generation_config.json", ids | (sampling and sampling | {"do_sample": True}))
    write_weights(export, root / "model.safetensors", export.shapes, str)
    write_tokenizer(export.tokenizer, root)


def config_keys(config: Qwen3Config, class_suffix: str) -> dict[str, Any]:
    keys = {key: value for key, value in vars(config).items() if key != "rope"}
    rope = _rope_keys(config.rope, config.head_dim)
    return {
        "architectures": [config.model_type.capitalize() + class_suffix],
        "model_type": config.model_type,
        "hidden_act": "silu",
        **keys,
        "rope_parameters": rope,
        # transformers 4 knows only these two, and would silently take its own defaults.
        "rope_theta": config.rope.base,
        **({} if rope["rope_type"] == "default" else {"rope_scaling": rope}),
    }


def _rope_keys(rope: RopeConfig, head_dim: int) -> dict[str, Any]:
    rope = _name_factors(rope, head_dim)
    scalings = (rope.scale != 1) + bool(rope.llama3) + bool(rope.yarn)
    require(
        rope.pairing == "half" and not rope.factors and scalings <= 1, f"config.json cannot express {rope}; save a GGUF"
    )
    keys: dict[str, Any] = {"rope_type": "default", "rope_theta": rope.base}
    if rope.width and rope.width != head_dim:
        warnings.warn(PARTIAL_ROTATION, stacklevel=2)
        keys["partial_rotary_factor"] = rope.width / head_dim
    if rope.scale != 1:
        keys |= {"rope_type": "linear", "factor": 1 / rope.scale}
    if scaling := rope.llama3 or rope.yarn:
        keys |= {"factor": scaling.factor, "original_max_position_embeddings": scaling.original_context}
    if rope.llama3:
        keys |= {"rope_type": "llama3", "low_freq_factor": rope.llama3.low, "high_freq_factor": rope.llama3.high}
    if yarn := rope.yarn:
        keys |= {
            "rope_type": "yarn",
            "beta_fast": yarn.beta_fast,
            "beta_slow": yarn.beta_slow,
            "truncate": yarn.truncate,
        }
        keys |= {"attention_factor": yarn.attention_factor} if yarn.attention_factor else {}
    return keys


def _name_factors(rope: RopeConfig, head_dim: int) -> RopeConfig:
    """llama.cpp's converter keeps only the factors that Llama 3's scaling gives. This finds the scaling again."""
    if not rope.factors or rope.llama3:
        return rope
    for power, high in product(range(4, 21), (4.0, 2.0, 8.0, 16.0, 32.0)):
        named = replace(rope, factors=None, llama3=Llama3Scaling(max(rope.factors), 2**power, 1.0, high))
        if torch.allclose(named.frequencies(head_dim), rope.frequencies(head_dim), rtol=2e-6, atol=0):
            return named
    return rope
