"""A text backbone's config and tensors as llama.cpp's GGUF has them."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from refzoo.loaders.checkpoint import Weights, set_aside
from refzoo.loaders.containers.gguf_reader import CONFIG_TENSORS
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dialects.expert_tensors import GGUF_STACKS, unstacked
from refzoo.loaders.tables import Table
from refzoo.models import DecoderConfig
from refzoo.models.decoder import ExpertsConfig, WindowedConfig
from refzoo.ops import RopeConfig
from refzoo.ops.errors import require

from .gguf_rope import has_own_ramp, read_rope, rope_keys
from .own_fields import except_own, own_field_keys, read_own_fields

SIZES = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
EXPERT_SIZES = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
# Keys by which relatives of these models change the maths, each with the values that change nothing.
NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "embedding_scale": (0, 1),  # A scale of 0 stands for none.
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "expert_weights_scale": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (0, 1),  # The second is the softmax.
    "leading_dense_block_count": 0,
    "use_parallel_residual": False,
}
# These keys describe images, or optional parts whose tensors are checked anyway.
HARMLESS = ("vision", "image_token_id", "video_token_id", "expert_shared_", "expert_feed_forward_length", "nextn_")
# The rows for a block that most families share.
BLOCK_ROWS = {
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


@dataclass(frozen=True, kw_only=True)
class GgufKeys:
    """What llama.cpp does for one family. `keys` are always those under the architecture's name."""

    architecture: str
    own_keys: Mapping[str, str] = field(default_factory=dict)  # for the family's own fields; by default their names
    rope_base: float | None = None  # where the key is absent; None makes it required
    applies_biases: bool = True
    applies_rope_factors: bool = True
    rotates_part_of_head: bool = False  # whether it applies a rotated width below the head size
    needs_even_heads: bool = False  # whether it assumes a head size of hidden_size / heads
    ranks: bool = False  # whether its rank pooling is the softmax of `cls.output` at the last token

    def read(self, file: Gguf, keys: Settings, kind: type[DecoderConfig]) -> DecoderConfig:
        return kind(**self.shared_fields(file, keys, kind), **self.own_fields(keys, kind))

    def own_fields(self, keys: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        return read_own_fields(kind, keys, self.own_keys)

    def shared_fields(self, file: Gguf, keys: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        stored = file.stored
        keys.expect(except_own(NEUTRAL, kind, self.own_keys))
        keys.pass_over(HARMLESS)
        sizes = keys.sizes(SIZES)
        heads = sizes["num_attention_heads"]
        even_share = sizes["hidden_size"] // heads
        # Ollama's converter writes `head_dim` beside llama.cpp's two keys.
        head_dim = keys.size("attention.key_length", keys.size("attention.head_dim", even_share))
        keys.expect({"attention.value_length": head_dim, "attention.head_dim": head_dim})
        width = _rotated_width(file, keys, head_dim, even_share)
        plain = RopeConfig(
            base=keys.number("rope.freq_base", self.rope_base), width=None if width == head_dim else width
        )
        return {
            **sizes,
            **_feed_forward_fields(file, keys, kind),
            "vocab_size": _vocabulary_size(file, keys),
            "num_key_value_heads": _shared_heads(keys, heads),
            "head_dim": head_dim,
            "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
            "rope": read_rope(file, keys, plain, head_dim, sizes["max_position_embeddings"]),
            # A family may always have biases on Q, K and V. Only this setting gives the output one too.
            "attention_bias": any(name.endswith(".attn_output.bias") for name in stored),
            "mlp_bias": any(name.endswith(".ffn_up.bias") for name in stored),
            "tie_word_embeddings": "output.weight" not in stored,
            "chosen_context": _within_window(file, keys, sizes["max_position_embeddings"]),
        }

    def weights(self, file: Gguf, config: DecoderConfig, table: Table) -> Weights:
        stored = {name: tensor for name, tensor in file.stored.items() if name not in CONFIG_TENSORS}
        blocks = file.settings(f"{file.architecture}.").size("block_count")
        used, skipped = set_aside(stored, lambda name: self.skipped(name, range(config.num_hidden_layers, blocks)))
        if isinstance(config, ExpertsConfig):
            used = unstacked(used, GGUF_STACKS, config.num_experts)
        return Weights(self.taken_apart(used, config), table.row, skipped)

    def skipped(self, name: str, further_blocks: range) -> str | None:
        """The part that a tensor belongs to, if it is not run. The file has `further_blocks` past the model's."""
        return None

    def taken_apart(self, tensors: Mapping[str, Stored], config: DecoderConfig) -> dict[str, Stored]:
        """The tensors under the table's names, with each joined one taken apart."""
        queries = config.num_attention_heads * config.head_dim
        shared = config.num_key_value_heads * config.head_dim
        return take_apart(tensors, "attn_qkv", {"attn_q": queries, "attn_k": shared, "attn_v": shared})

    def write(self, config: DecoderConfig) -> dict[str, Any]:
        sizes = SIZES | EXPERT_SIZES if isinstance(config, ExpertsConfig) else SIZES
        return {
            **{key: getattr(config, name) for name, key in sizes.items()},
            "feed_forward_length": config.intermediate_size,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            **rope_keys(config.rope, config.head_dim),
            **self.own_field_keys(config),
        }

    def own_field_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return own_field_keys(config, self.own_keys)

    def lost_maths(self, config: DecoderConfig) -> list[str]:
        """What the model does that a GGUF has no key for, or that llama.cpp would ignore."""
        window = config.sliding_window if isinstance(config, WindowedConfig) else None
        rope = config.rope
        has_uneven_heads = config.num_attention_heads * config.head_dim != config.hidden_size
        ignored = {
            "a head size other than hidden_size / heads": has_uneven_heads and self.needs_even_heads,
            "a rotated width below the head size": rope.width not in (None, config.head_dim)
            and not self.rotates_part_of_head,
            "YaRN betas or rounding of its own": rope.yarn and has_own_ramp(rope.yarn),
            "RoPE factors": (rope.llama3 or rope.factors or rope.longrope) and not self.applies_rope_factors,
            "biases": (config.attention_bias or config.mlp_bias) and not self.applies_biases,
        }
        lost = [f"the sliding window of {window:,}"] if window and window < config.longest_context else []
        return lost + [f"{what}, which llama.cpp ignores here" for what, present in ignored.items() if present]


def _within_window(file: Gguf, keys: Settings, context: int) -> int | None:
    """llama.cpp ignores a window in these families. Up to the window's length, that changes nothing."""
    window = keys.get("attention.sliding_window", int, 0)
    if not 0 < window < context:
        return None
    cause = f"{file}: llama.cpp ignores {keys.prefix}attention.sliding_window, so the context ends at the window"
    warnings.warn(f"{cause}; load the model's folder, or give context= or --context to go past it", stacklevel=2)
    return window


def _feed_forward_fields(file: Gguf, keys: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
    if not issubclass(kind, ExpertsConfig):
        keys.expect({"expert_count": 0, "expert_used_count": 0, "expert_weights_norm": (False, True)})
        return {"intermediate_size": keys.size("feed_forward_length")}
    keys.expect({"expert_weights_norm": True})
    used = keys.size("expert_used_count")
    dense_width = keys.raw("feed_forward_length", 0) and keys.size("feed_forward_length")  # No layer needs it.
    inner = keys.size("expert_feed_forward_length", dense_width // used or None)
    balance = file.settings("refzoo.").number("router_aux_loss_coef", kind.router_aux_loss_coef, above=-math.inf)
    return {
        "intermediate_size": dense_width or inner,
        "moe_intermediate_size": inner,
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": used,
        "router_aux_loss_coef": balance,
    }


def _rotated_width(file: Gguf, keys: Settings, head_dim: int, even_share: int) -> int:
    width = keys.size("rope.dimension_count", head_dim)
    # Only Ollama's converter writes `head_dim`. It stores hidden_size / heads as the width, but rotates whole heads.
    if "attention.head_dim" in keys and width == even_share != head_dim:
        cause = f"{keys.prefix}rope.dimension_count = {width} is a known bug of Ollama's converter"
        warnings.warn(f"{file}: {cause}; all {head_dim} channels of a head are rotated", stacklevel=2)
        return head_dim
    return width


def _shared_heads(keys: Settings, heads: int) -> int:
    key = "attention.head_count_kv"
    counts = keys.raw(key, heads)
    if isinstance(counts, list):  # A list with one for each layer has 0 for those that do not attend.
        return Settings({key: [count for count in counts if count != 0]}, keys.prefix).size(key)
    return keys.size(key, heads)


def _vocabulary_size(file: Gguf, keys: Settings) -> int:
    embedding = file.stored.get("token_embd.weight")
    if embedding and embedding.shape:
        rows = embedding.shape[0]
    else:
        rows = len(file.settings().texts("tokenizer.ggml.tokens", []))
    require(rows or "vocab_size" in keys, "the tensor token_embd.weight is missing")
    return keys.size("vocab_size", rows)


def take_apart(
    tensors: Mapping[str, Stored], joined: str, parts: Mapping[str, int], within: str = ""
) -> dict[str, Stored]:
    """Replaces each layer's tensor `joined` by `parts`, which lie in it one after another with so many rows each."""
    found = dict(tensors)
    total = sum(parts.values())
    for name, tensor in tensors.items():
        if f".{joined}." not in name or not name.startswith(within):
            continue
        require(tensor.numel and tensor.shape[:1] == (total,), f"{name} is {list(tensor.shape)}, not {total} rows")
        require(len(tensor.shape) > 1 or tensor.kind in ("F32", "F16", "BF16"), f"{name} cannot be {tensor.kind}")
        del found[name]
        start = 0
        for part, rows in parts.items():
            own_name = name.replace(joined, part)
            require(own_name not in tensors, f"{own_name} is stored twice: alone, and in {name}")
            found[own_name] = tensor.part(start, (rows, *tensor.shape[1:]))
            start += found[own_name].numel
    return found
