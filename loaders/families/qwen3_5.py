"""Qwen3.5 in files. Only its text model is run: not the vision tower, nor the multi-token prediction (MTP) block."""

import operator
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dialects.text.family import TINY_SIZES, DecisionNames, Family
from refzoo.loaders.dialects.text.folder_keys import MOST_LAYERS, FolderKeys
from refzoo.loaders.dialects.text.gguf_keys import BLOCK_ROWS, GgufKeys, take_apart
from refzoo.loaders.tables import InTurn, OtherValues, ReorderedColumns, ReorderedRows, Row, Rows, Squeezed
from refzoo.models import DecoderConfig, Qwen3_5, Qwen3_5Config
from refzoo.models.qwen3_5 import FULL, LINEAR, every_nth_attends
from refzoo.ops import RopeConfig
from refzoo.ops.errors import require

MTP = "the multi-token prediction block"
VISION = "the vision tower"
ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor")
OLDER_LAYER_TYPES = {"mamba": LINEAR, "attention": FULL}
LINEAR_SIZES = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
# For text, M-RoPE's three positions are equal, so these GGUF keys change nothing.
MROPE_KEYS = ("rope.dimension_sections", "rope.mrope_", "mrope_")


def mrope_sections(config: DecoderConfig) -> list[int]:
    """The frequencies go to time, row and column in turn. llama.cpp rotates only those that the sections cover."""
    pairs = (config.rope.width or config.head_dim) // 2
    return [len(range(first, pairs, 3)) for first in range(3)]


def _interval(config: Qwen3_5Config) -> int:
    kinds = config.layer_types
    return kinds.index(FULL) + 1 if FULL in kinds else len(kinds) + 1


@dataclass(frozen=True, kw_only=True)
class Qwen3_5Folder(FolderKeys):
    def read(self, settings: Settings, kind: type[DecoderConfig]) -> DecoderConfig:
        """The published config has the text model's under `text_config`, and either may tie the embeddings."""
        text = settings.section("text_config") if "text_config" in settings else settings
        if text is not settings:
            misplaced = [key for key in ROPE_KEYS if key in settings and settings.raw(key) != text.raw(key, {})]
            require(not misplaced, f"{', '.join(misplaced)} would change nothing here; move it into text_config")
        config = super().read(text, kind)
        return replace(config, tie_word_embeddings=True) if settings.get("tie_word_embeddings", bool, False) else config

    def own_fields(self, settings: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        # `output_gate_type` names the SiLU in the DeltaNet's gated norm, and not attention's gate.
        settings.expect({"attn_output_gate": True, "output_gate_type": ("swish", "silu", True)})
        settings.expect({"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []})
        by_interval = every_nth_attends(settings.size("num_hidden_layers"), settings.size("full_attention_interval", 4))
        layer_types = (OLDER_LAYER_TYPES.get(name, name) for name in settings.texts("layer_types", [*by_interval]))
        return super().own_fields(settings, kind) | {"layer_types": tuple(layer_types)}

    def refuse_window(self, settings: Settings, context: int) -> None:
        """A size alone switches no window on, and the config checks its own `layer_types`."""
        settings.expect({"use_sliding_window": False})

    def write(self, config: DecoderConfig, head: str) -> dict[str, Any]:
        keys = super().write(config, head)
        keys["rope_parameters"] |= {"mrope_section": mrope_sections(config), "mrope_interleaved": True}
        assert isinstance(config, Qwen3_5Config)
        interval = _interval(config)
        if config.layer_types == every_nth_attends(config.num_hidden_layers, interval):
            keys["full_attention_interval"] = interval  # mlx-lm reads this, and not `layer_types`.
        return keys | {"attn_output_gate": True}


@dataclass(frozen=True, kw_only=True)
class Qwen3_5Gguf(GgufKeys):
    def read(self, file: Gguf, keys: Settings, kind: type[DecoderConfig]) -> DecoderConfig:
        rotated = [key for key in file.metadata if key.startswith("prism.hadamard.")]
        require(not rotated, f"{', '.join(rotated[:3])}: weights in a rotated basis are not supported")
        keys.expect({"ssm.v_head_reordered": True})
        keys.pass_over(MROPE_KEYS)
        shared = self.shared_fields(file, keys, kind)
        blocks = shared["num_hidden_layers"]
        require(blocks <= MOST_LAYERS, f"the config has over {MOST_LAYERS:,} layers")
        layers = blocks - keys.get("nextn_predict_layers", int, 0)
        require(0 < layers <= blocks, f"{keys.prefix}nextn_predict_layers does not fit block_count")
        prefix = f"blk.{layers}."
        first_skipped = [name for name in file.stored if name.startswith(prefix)]
        if layers < blocks and first_skipped:
            is_mtp = any(".nextn." in name for name in first_skipped)
            require(is_mtp, f"{keys.prefix}nextn_predict_layers counts {prefix}*, which is one of the model's layers")
        sizes = keys.sizes({**LINEAR_SIZES, **self.own_keys})
        value_dim, rest = divmod(keys.size("ssm.inner_size"), sizes["linear_num_value_heads"])
        require(value_dim and not rest, f"{keys.prefix}ssm.inner_size is no multiple of ssm.time_step_rank")
        shared |= {"num_hidden_layers": layers, "layer_types": self.layer_types(keys, layers)}
        sizes["linear_value_head_dim"] = value_dim
        return kind(**shared, **sizes)

    def layer_types(self, keys: Settings, layers: int) -> tuple[str, ...]:
        interval = keys.size("full_attention_interval", 4)
        shared_heads = keys.raw("attention.head_count_kv", 1)
        if "attention.recurrent_layers" in keys:
            return tuple(LINEAR if is_so else FULL for is_so in keys.get("attention.recurrent_layers", list)[:layers])
        if isinstance(shared_heads, list) and 0 in shared_heads:  # Ollama gives its linear layers none.
            return tuple(FULL if count else LINEAR for count in shared_heads[:layers])
        return every_nth_attends(layers, interval)

    def skipped(self, name: str, further_blocks: range) -> str | None:
        block = re.match(r"blk\.(\d{1,9})\.", name)
        if name.startswith("mtp.") or (block and int(block[1]) in further_blocks):
            return MTP
        return VISION if name.startswith(("v.", "mm.")) else None

    def taken_apart(self, tensors: Mapping[str, Stored], config: DecoderConfig) -> dict[str, Stored]:
        """Newer converters join some projections, and Ollama's has its own name for `dt_bias`."""
        assert isinstance(config, Qwen3_5Config)
        heads = config.linear_num_value_heads
        values = heads * config.linear_value_head_dim
        mixed = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
        renamed = {re.sub(r"\.ssm_dt$", ".ssm_dt.bias", name): tensor for name, tensor in tensors.items()}
        require(len(renamed) == len(tensors), "a layer has both ssm_dt and ssm_dt.bias")
        for name, tensor in renamed.items():
            if ".ffn_gate_inp_shexp." in name and len(tensor.shape) == 1:  # llama.cpp drops a first axis of 1.
                renamed[name] = replace(tensor, shape=(1, *tensor.shape))
        tensors = take_apart(renamed, "attn_qkv_gate", {"attn_qkv": mixed, "attn_gate": values})
        queries = 2 * config.num_attention_heads * config.head_dim  # Each head's gate lies beside it.
        shared = config.num_key_value_heads * config.head_dim
        for layer, kind in enumerate(config.layer_types):
            if kind == FULL:  # A linear layer has a projection of its own by this name.
                parts = {"attn_q": queries, "attn_k": shared, "attn_v": shared}
                tensors = take_apart(tensors, "attn_qkv", parts, within=f"blk.{layer}.")
        return take_apart(tensors, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})

    def own_field_keys(self, config: DecoderConfig) -> dict[str, Any]:
        assert isinstance(config, Qwen3_5Config)
        kinds = config.layer_types
        interval = _interval(config)
        if kinds != every_nth_attends(len(kinds), interval):
            cause = "these layer types follow no interval"
            warnings.warn(f"{cause}, so llama.cpp needs a build that reads attention.recurrent_layers", stacklevel=2)
        if config.linear_key_head_dim != config.linear_value_head_dim:
            cause = "llama.cpp needs linear keys and values of one width"
            warnings.warn(f"{cause}, so only refzoo will load this file", stacklevel=2)
        return {
            **{key: getattr(config, name) for name, key in {**LINEAR_SIZES, **self.own_keys}.items()},
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "full_attention_interval": interval,
            "attention.recurrent_layers": [kind == LINEAR for kind in kinds],
            "rope.dimension_sections": [*mrope_sections(config), 0],
        }


def tiled_order(config: Qwen3_5Config, per_head: int, count: int) -> Tensor:
    """Where each of `count` rows lies in a GGUF, whose last rows are `per_head` for each value head.

    We keep the value heads of one key head together. llama.cpp interleaves them: head p uses key head p mod K.
    """
    key_heads = config.linear_num_key_heads
    first = count - config.linear_num_value_heads * per_head
    places = torch.arange(first, count).view(-1, key_heads, per_head)
    return torch.cat((torch.arange(first), places.transpose(0, 1).flatten()))


def _a_log(rate: Tensor) -> Tensor:
    require((rate <= 0).all(), "ssm_a must be −exp(A_log), and this one is not negative; convert the model again")
    return (-rate).log()


def _negative_exp(a_log: Tensor) -> Tensor:
    return -a_log.exp()


# A loaded model keeps these functions, and a lambda could not be pickled with it.
PLUS_ONE = OtherValues(from_file=partial(operator.add, -1), to_file=partial(operator.add, 1))
NEGATIVE_EXP = OtherValues(from_file=_a_log, to_file=_negative_exp)


def block_rows(config: Qwen3_5Config) -> Rows:
    by_head = ReorderedRows(partial(tiled_order, config, 1))
    by_value = partial(tiled_order, config, config.linear_value_head_dim)
    return {
        **BLOCK_ROWS,
        "input_layernorm": Row("attn_norm", PLUS_ONE),
        "post_attention_layernorm": Row("post_attention_norm", PLUS_ONE),
        "self_attn.q_norm": Row("attn_q_norm", PLUS_ONE),
        "self_attn.k_norm": Row("attn_k_norm", PLUS_ONE),
        "linear_attn.in_proj_qkv": Row("attn_qkv", ReorderedRows(by_value)),
        "linear_attn.in_proj_z": Row("attn_gate", ReorderedRows(by_value)),
        "linear_attn.in_proj_b": Row("ssm_beta", by_head),
        "linear_attn.in_proj_a": Row("ssm_alpha", by_head),
        "linear_attn.conv1d": Row("ssm_conv1d", InTurn(ReorderedRows(by_value), Squeezed()), kind="F32"),
        "linear_attn.A_log": Row("ssm_a", InTurn(by_head, NEGATIVE_EXP)),
        "linear_attn.dt_bias": Row("ssm_dt.bias", by_head),
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": Row("ssm_out", ReorderedColumns(by_value)),
    }


TINY_HYBRID_SIZES: dict[str, Any] = TINY_SIZES | {"num_hidden_layers": 3}
FAMILY = Family(
    config=Qwen3_5Config,
    language_model=Qwen3_5,
    folder=Qwen3_5Folder(
        class_prefix="Qwen3_5",
        backbone_class="TextModel",
        model_types=("qwen3_5_text", "qwen3_5"),
        head_dim=256,
        rotated_share=0.25,
        ignored=("mlp_bias",),
        kept_wide=("linear_attn.A_log", "linear_attn.norm.weight"),
        # Some releases of transformers 5 save the text model three levels deep.
        backbone_prefixes=("model.", "model.language_model.", "model." + 3 * "language_model.", "language_model.", ""),
        skipped={"visual.": VISION, "mtp.": MTP},
    ),
    gguf=Qwen3_5Gguf(
        architecture="qwen35", applies_biases=False, applies_rope_factors=False, rotates_part_of_head=True
    ),
    block_rows=block_rows,
    final_norm_row=Row("output_norm", PLUS_ONE),
    tiny=Qwen3_5Config(
        **TINY_HYBRID_SIZES,
        rope=RopeConfig(base=10_000_000.0, width=16),
        layer_types=(LINEAR, FULL, LINEAR),
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        tie_word_embeddings=True,
    ),
    # Upstream's name is unconfirmed. The published packages split text as Qwen3 does, whatever their GGUFs say.
    decision_names=DecisionNames(
        package="qwen3.5", gguf=None, known_by="ssm.conv_kernel", pre_tokenizers={"qwen35": "qwen2"}
    ),
)
