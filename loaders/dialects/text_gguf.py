"""Qwen3 and Llama as llama.cpp stores them."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from refzoo.models import Qwen3Config
from refzoo.ops import Llama3Scaling, RopeConfig, Yarn
from refzoo.ops.errors import RefzooError, blame, require

from ..checkpoint import Checkpoint, Export, NameTable, Weights, within
from ..gguf_reader import ROPE_FACTORS
from ..gguf_writer import Entry, descriptive_metadata, entries, general_keys, plain_entry, write_gguf
from ..settings import Settings
from ..sources import Gguf
from ..stored import Stored
from ..tokenizer_gguf import tokenizer_metadata
from .refusals import CLASSIFIER, EXPERTS, LONGROPE, SLIDING_WINDOW
from .text_folder import CONFIGS

LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
BACKBONE = {"model.embed_tokens": "token_embd", "model.norm": "output_norm"} | within(
    "model.layers.{}.", "blk.{}.", LAYER
)
NAMES = NameTable(BACKBONE | {"lm_head": "output"})
SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
TURNED = re.compile(r"blk\.\d+\.attn_[qk]\.(weight|bias)")


def recognise(file: Gguf) -> bool:
    return file.architecture in CONFIGS


def read(file: Gguf) -> Checkpoint:
    with blame(file):
        keys = file.settings(f"{file.architecture}.")
        config = read_backbone(file, keys, file.architecture)
        keys.expect({"pooling_type": 0, "tensor_data_layout": ("reference", "Meta AI original pth")})
        keys.refuse_unread()
        weights = Weights(backbone_tensors(file, config), NAMES)
        return Checkpoint(file, config, lambda: weights, descriptive_metadata(file))


def read_backbone(file: Gguf, keys: Settings, model_type: str) -> Qwen3Config:
    stored = file.stored
    require(keys.raw("expert_count", 0) == 0, f"{keys.prefix}expert_count is set: {EXPERTS}")
    require(keys.raw("attention.sliding_window", 0) == 0, f"{keys.prefix}attention.sliding_window: {SLIDING_WINDOW}")
    require(not any(name.startswith("cls.") for name in stored), f"the tensors cls.* are {CLASSIFIER}")
    require("rope_factors_long.weight" not in stored, f"rope_factors_long.weight: {LONGROPE}")

    sizes = keys.sizes(SIZES)
    heads = sizes["num_attention_heads"]
    head_dim = keys.size("attention.key_length", sizes["hidden_size"] // heads)
    keys.expect({"attention.value_length": head_dim, "attention.causal": True, "expert_used_count": 0})
    embedding = stored.get("token_embd.weight")
    rows = (
        embedding.shape[0] if embedding and embedding.shape else len(file.settings().texts("tokenizer.ggml.tokens", []))
    )
    require(rows or "vocab_size" in keys, "the tensor token_embd.weight is missing")
    return CONFIGS[model_type](
        **sizes,
        vocab_size=keys.size("vocab_size", rows),
        num_key_value_heads=keys.size("attention.head_count_kv", heads),
        head_dim=head_dim,
        rms_norm_eps=keys.number("attention.layer_norm_rms_epsilon"),
        rope=_read_factors(file, _read_rope(keys, model_type, head_dim, sizes["max_position_embeddings"]), head_dim),
        attention_bias="blk.0.attn_q.bias" in stored,
        mlp_bias="blk.0.ffn_up.bias" in stored,
        tie_word_embeddings="output.weight" not in stored,
    )


def _read_rope(keys: Settings, model_type: str, head_dim: int, context: int) -> RopeConfig:
    # Early Llama files leave out a base of 10,000. For Qwen3 that default would give fluent, wrong answers.
    base = keys.number("rope.freq_base", 10_000.0 if model_type == "llama" else None)
    width = keys.size("rope.dimension_count", head_dim)
    config = RopeConfig(base=base, width=None if width == head_dim else width)
    scaling = keys.under("rope.scaling.")
    kind = scaling.get("type", str, "linear")
    factor = scaling.number("factor", keys.number("rope.scale_linear", 1.0), above=-1e-9) or 1.0
    original = scaling.get("original_context_length", int, 0) or context
    if kind == "linear":
        config = replace(config, scale=1 / factor)
    elif kind == "yarn":
        require(original > 0, f"{scaling.prefix}original_context_length must be positive")
        betas = scaling.number("yarn_beta_fast", 32.0), scaling.number("yarn_beta_slow", 1.0)
        yarn = Yarn(factor, original, *betas, scaling.get("yarn_truncate", bool, True))
        magnitude = scaling.number("yarn_attn_factor", yarn.magnitude) * scaling.number("attn_factor", 1.0)
        config = replace(
            config, yarn=yarn if magnitude == yarn.magnitude else replace(yarn, attention_factor=magnitude)
        )
    elif kind != "none":
        reason = LONGROPE if kind == "longrope" else "it is not supported; none, linear and yarn are"
        raise RefzooError(f"{scaling.prefix}type = {kind}: {reason}")
    scaling.expect({"yarn_ext_factor": (1, -1)} if config.yarn else {"attn_factor": 1})
    scaling.refuse_unread(harmless=("finetuned",))
    return config


def _read_factors(file: Gguf, rope: RopeConfig, head_dim: int) -> RopeConfig:
    if ROPE_FACTORS not in file.stored:
        return rope
    stored, pairs = file.stored[ROPE_FACTORS], (rope.width or head_dim) // 2
    require(stored.shape == (pairs,), f"{ROPE_FACTORS} has the shape {list(stored.shape)}, not [{pairs}]")
    factors = stored.read().float()
    require((factors.isfinite() & (factors > 0)).all(), f"{ROPE_FACTORS} must be positive and finite")
    noted = file.settings("refzoo.rope.llama3.")
    if noted.values:  # our own files keep the scaling that the factors came from
        scaling = Llama3Scaling(
            noted.number("factor"), noted.size("original_context"), noted.number("low"), noted.number("high")
        )
        if torch.allclose(_factors(named := replace(rope, llama3=scaling), head_dim), factors, rtol=1e-6, atol=0):
            return named
    return replace(rope, factors=tuple(factors.tolist()))


def _factors(rope: RopeConfig, head_dim: int) -> Tensor:
    plain = RopeConfig(base=rope.base, width=rope.width)
    scaled = replace(plain, factors=rope.factors, llama3=rope.llama3)
    return (plain.frequencies(head_dim, torch.float64) / scaled.frequencies(head_dim, torch.float64)).float()


def adjacent_order(rows: int, config: Qwen3Config) -> Tensor:
    """Where each of our Q or K rows lies in a Llama GGUF, which llama.cpp turns by adjacent pairs."""
    width, order = config.rope.width or config.head_dim, torch.arange(rows).view(-1, config.head_dim)
    return torch.cat((order[:, 0:width:2], order[:, 1:width:2], order[:, width:]), 1).flatten()


def backbone_tensors(file: Gguf, config: Qwen3Config) -> dict[str, Stored]:
    tensors = {name: tensor for name, tensor in file.stored.items() if name != ROPE_FACTORS}
    for name, tensor in tensors.items():
        whole_heads = tensor.numel and tensor.shape and tensor.shape[0] % config.head_dim == 0  # else reported later
        if config.model_type == "llama" and TURNED.fullmatch(name) and whole_heads and tensor.nbytes:
            tensors[name] = replace(tensor, row_order=adjacent_order(tensor.shape[0], config))
    return tensors


def write(export: Export, path: Path) -> None:
    config = export.config
    write_backbone(export, path, config, config.model_type, {}, entries(export, NAMES, lambda _: export.kind))


def write_backbone(
    export: Export, path: Path, config: Qwen3Config, architecture: str, more: dict[str, Any], tensors: dict[str, Entry]
) -> None:
    """`more` holds further keys, and wins; `{}` in one stands for the architecture."""
    rope = config.rope
    require(rope.pairing == "half", "a GGUF cannot record RoPE on adjacent pairs for this architecture")
    keys = {theirs: getattr(config, ours) for ours, theirs in SIZES.items()} | {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        **_rope_keys(rope, config.head_dim),
    }
    metadata = general_keys(export) | {f"{architecture}.{key}": value for key, value in keys.items()}
    if rope.llama3 or rope.factors:
        tensors = {ROPE_FACTORS: plain_entry(_factors(rope, config.head_dim))} | tensors
    if rope.llama3:
        metadata |= {f"refzoo.rope.llama3.{key}": value for key, value in vars(rope.llama3).items()}
    if config.model_type == "llama":
        tensors = {
            name: _adjacent(entry, config) if TURNED.fullmatch(name) else entry for name, entry in tensors.items()
        }
    metadata |= tokenizer_metadata(export.tokenizer, config.vocab_size)
    _warn_of_llama_cpp(config)
    write_gguf(path, architecture, metadata | {key.format(architecture): value for key, value in more.items()}, tensors)


def _adjacent(entry: Entry, config: Qwen3Config) -> Entry:
    return entry._replace(values=lambda: entry.values().cpu()[adjacent_order(entry.shape[0], config).argsort()])


def _rope_keys(rope: RopeConfig, head_dim: int) -> dict[str, Any]:
    require(rope.scale == 1 or not rope.yarn, "a GGUF cannot record a RoPE scale together with YaRN")
    scaling: dict[str, Any] = {} if rope.scale == 1 else {"type": "linear", "factor": 1 / rope.scale}
    if yarn := rope.yarn:
        usual = Yarn(yarn.factor, yarn.original_context)
        scaling = {
            "type": "yarn",
            "factor": float(yarn.factor),
            "original_context_length": yarn.original_context,
            "attn_factor": None if yarn.magnitude == usual.magnitude else yarn.magnitude / usual.magnitude,
            "yarn_beta_fast": float(yarn.beta_fast),
            "yarn_beta_slow": float(yarn.beta_slow),
            "yarn_truncate": None if yarn.truncate else False,
        }
    keys = {"rope.freq_base": float(rope.base), "rope.dimension_count": rope.width or head_dim}
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _warn_of_llama_cpp(config: Qwen3Config) -> None:
    rope, is_qwen = config.rope, config.model_type == "qwen3"
    unknown = {
        "a rotated width below the head size": rope.width not in (None, config.head_dim),
        "YaRN betas of its own": rope.yarn and (rope.yarn.beta_fast, rope.yarn.beta_slow) != (32, 1),
        "RoPE factors": is_qwen and (rope.llama3 or rope.factors),
        "biases": is_qwen and (config.attention_bias or config.mlp_bias),
    }
    if found := [what for what, present in unknown.items() if present]:
        cause = f"llama.cpp does not apply {' or '.join(found)} to {config.model_type}"
        warnings.warn(f"{cause}, so only refzoo will run this file correctly", stacklevel=2)
