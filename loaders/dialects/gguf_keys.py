"""A text backbone's config and tensors as llama.cpp's GGUF has them."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from refzoo.models import DecoderConfig
from refzoo.models.decoder import ExpertsConfig, WindowedConfig
from refzoo.ops import RopeConfig
from refzoo.ops.errors import require

from ..checkpoint import Weights, set_aside
from ..containers.gguf_reader import CONFIG_TENSORS
from ..containers.settings import Settings
from ..containers.sources import Gguf
from ..containers.stored import Stored
from .expert_tensors import GGUF_STACKS, unstacked
from .gguf_rope import has_own_ramp, read_rope, rope_keys
from .own_fields import own_field_keys, read_own_fields
from .tables import Table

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
    turns_parts: bool = False  # whether it applies a rotated width below the head size
    needs_even_heads: bool = False  # whether it takes a head's size to be the width over the heads
    ranks: bool = False  # whether its rank pooling is the softmax of `cls.output` at the last token

    def read(self, file: Gguf, keys: Settings, kind: type[DecoderConfig]) -> DecoderConfig:
        return kind(**self.shared_fields(file, keys, kind), **self.own_fields(keys, kind))

    def own_fields(self, keys: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        return read_own_fields(kind, keys, self.own_keys)

    def shared_fields(self, file: Gguf, keys: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        stored = file.stored
        if keys.raw("attention.sliding_window", 0) != 0:
            cause = f"{keys.prefix}attention.sliding_window is ignored, as in llama.cpp"
            warnings.warn(f"{file}: {cause}; for a window, load the model's folder", stacklevel=2)
        sizes = keys.sizes(SIZES)
        heads = sizes["num_attention_heads"]
        even_share = sizes["hidden_size"] // heads
        # Ollama's converter writes `head_dim` beside llama.cpp's two keys.
        head_dim = keys.size("attention.key_length", keys.size("attention.head_dim", even_share))
        keys.expect({"attention.value_length": head_dim, "attention.head_dim": head_dim})
        keys.expect({"attention.causal": True})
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
        if lost := self.not_applied(config):
            cause = f"llama.cpp does not apply {' or '.join(lost)} to {config.model_type}"
            warnings.warn(f"{cause}, so only refzoo will run this file correctly", stacklevel=2)
        return {
            **{key: getattr(config, name) for name, key in SIZES.items()},
            **_feed_forward_keys(config),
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
        """What the model does that a GGUF has no key for, so that every reader would compute something else."""
        window = config.sliding_window if isinstance(config, WindowedConfig) else None
        return [f"the sliding window of {window:,}"] if window and window < config.longest_context else []

    def not_applied(self, config: DecoderConfig) -> list[str]:
        """The settings of `config` that llama.cpp would ignore."""
        rope = config.rope
        has_uneven_heads = config.num_attention_heads * config.head_dim != config.hidden_size
        lost = {
            "a head size other than the width over the heads": has_uneven_heads and self.needs_even_heads,
            "a rotated width below the head size": rope.width not in (None, config.head_dim) and not self.turns_parts,
            "YaRN betas or rounding of its own": rope.yarn and has_own_ramp(rope.yarn),
            "RoPE factors": (rope.llama3 or rope.factors or rope.longrope) and not self.applies_rope_factors,
            "biases": (config.attention_bias or config.mlp_bias) and not self.applies_biases,
        }
        return [what for what, present in lost.items() if present]


def _feed_forward_fields(file: Gguf, keys: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
    if not issubclass(kind, ExpertsConfig):
        keys.expect({"expert_count": 0, "expert_used_count": 0})
        return {"intermediate_size": keys.size("feed_forward_length")}
    keys.expect({"expert_weights_scale": (0, 1), "expert_weights_norm": True})  # A scale of 0 stands for none.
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


def _feed_forward_keys(config: DecoderConfig) -> dict[str, int]:
    keys = {"feed_forward_length": config.intermediate_size}
    if isinstance(config, ExpertsConfig):
        keys |= {key: getattr(config, name) for name, key in EXPERT_SIZES.items()}
    return keys


def _rotated_width(file: Gguf, keys: Settings, head_dim: int, even_share: int) -> int:
    width = keys.size("rope.dimension_count", head_dim)
    # Ollama's converter, which `head_dim` gives away, writes the width over the heads here but turns whole heads.
    if "attention.head_dim" in keys and width == even_share != head_dim:
        cause = f"{keys.prefix}rope.dimension_count = {width} is a known slip of Ollama's converter"
        warnings.warn(f"{file}: {cause}; all {head_dim} channels of a head are turned", stacklevel=2)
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


def take_apart(tensors: Mapping[str, Stored], joined: str, parts: Mapping[str, int]) -> dict[str, Stored]:
    """Replaces each layer's tensor `joined` by `parts`, which lie in it one after another with so many rows each."""
    found = dict(tensors)
    total = sum(parts.values())
    for name, tensor in tensors.items():
        if f".{joined}." not in name:
            continue
        sizes = " + ".join(map(str, parts.values()))
        require(
            tensor.numel and tensor.shape[:1] == (total,),
            f"{name} is {list(tensor.shape)}, and its config needs {sizes} rows",
        )
        require(len(tensor.shape) > 1 or tensor.kind in ("F32", "F16", "BF16"), f"{name} cannot be {tensor.kind}")
        del found[name]
        start = 0
        for part, rows in parts.items():
            own_name = name.replace(joined, part)
            require(own_name not in tensors, f"{own_name} is stored twice: alone, and in {name}")
            found[own_name] = tensor.part(start, (rows, *tensor.shape[1:]))
            start += found[own_name].numel
    return found
