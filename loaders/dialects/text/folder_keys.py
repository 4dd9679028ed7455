"""A text backbone's config as transformers' config.json has it."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dialects.expert_tensors import FOLDER_STACKS, unstacked
from refzoo.models import DecoderConfig
from refzoo.models.decoder import ExpertsConfig, WindowedConfig
from refzoo.ops.errors import require

from .folder_rope import read_rope, rope_keys
from .own_fields import except_own, own_field_names, read_own_fields

SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
# These fields of our configs have other keys in a file, or none.
NOT_KEYS = ("rope", "chosen_context", "sliding_window", "full_layers")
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
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "logit_scale": 1,
    "clip_qkv": None,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "routed_scaling_factor": 1,
    "n_group": 1,
    "n_shared_experts": 0,
}
FULL, SLIDING = "full_attention", "sliding_attention"
MOST_LAYERS = 2**16  # A larger count is refused before a list of that length is made.


class WindowRules(NamedTuple):
    """What transformers does with one family's sliding-window keys."""

    has_switch: bool = False  # A window counts only with `use_sliding_window`.
    counts_full_layers: bool = False  # Without `layer_types`, the first `max_window_layers` layers have no window.
    by_layer: bool = True  # whether some layers can have the window and others not


@dataclass(frozen=True, kw_only=True)
class FolderKeys:
    """What transformers does for one family. The keys have the names of the config's fields."""

    class_prefix: str  # what stands before "ForCausalLM"
    backbone_class: str = "Model"  # what follows it where there is no head
    model_types: tuple[str, ...] = ()  # on the hub, the one to write first; by default the config's own
    rotated_share: float | None = None  # the default `partial_rotary_factor`; None where transformers ignores the key
    backbone_prefixes: tuple[str, ...] = ("model.", "")  # what may stand before the backbone's tensor names
    skipped: Mapping[str, str] = field(default_factory=dict)  # the modules that refzoo does not run, at any depth
    head_dim: int | None = None  # where the key is absent; None means hidden_size / heads
    windows: WindowRules | None = None  # None where transformers applies no window
    has_classifier: bool = True
    ignored: tuple[str, ...] = ()  # These flags of our config have no effect in transformers.
    kept_wide: tuple[str, ...] = ()  # suffixes of the tensors that stay float32 in a 16-bit folder

    def read(self, settings: Settings, kind: type[DecoderConfig]) -> DecoderConfig:
        return kind(
            **self.shared_fields(settings, kind),
            **(_read_window(settings, self.windows) if self.windows else {}),
            **_feed_forward_fields(settings, kind),
            **self.own_fields(settings, kind),
        )

    def shared_fields(self, settings: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        sizes = {key: settings.size(key) for key in SIZES}
        require(sizes["num_hidden_layers"] <= MOST_LAYERS, f"the config has over {MOST_LAYERS:,} layers")
        heads = sizes["num_attention_heads"]
        head_dim = settings.size("head_dim", self.head_dim or sizes["hidden_size"] // heads)
        settings.expect(except_own(NEUTRAL | {"query_pre_attn_scalar": head_dim}, kind, {}))
        if "no_rope_layers" not in own_field_names(kind):
            has_rope = all(settings.get("no_rope_layers", list, []))
            require(has_rope, "no_rope_layers turns RoPE off, which is not supported")
        context = settings.size("max_position_embeddings", kind.max_position_embeddings)
        if not self.windows:
            self.refuse_window(Settings(except_own(settings.values, kind, {}), settings.prefix), context)
        dropout = settings.number("attention_dropout", 0.0, above=-math.inf)
        require(0 <= dropout < 1, f"attention_dropout must be from 0 to below 1, not {dropout}")
        return {
            **sizes,
            "num_key_value_heads": settings.size("num_key_value_heads", heads),
            "head_dim": head_dim,
            "max_position_embeddings": context,
            "rms_norm_eps": settings.number("rms_norm_eps", 1e-6),
            "rope": read_rope(settings, self.rotated_share, head_dim, context),
            "attention_bias": settings.get("attention_bias", bool, False),
            "attention_dropout": dropout,
            "mlp_bias": settings.get("mlp_bias", bool, False),
            "tie_word_embeddings": settings.get("tie_word_embeddings", bool, False),
        }

    def own_fields(self, settings: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        return read_own_fields(kind, settings, {})

    def skipped_part(self, name: str) -> str | None:
        return next((part for prefix, part in self.skipped.items() if f".{prefix}" in f".{name}"), None)

    def refuse_window(self, settings: Settings, context: int) -> None:
        """A window over the whole context changes nothing, and so is allowed."""
        advice = "this architecture has no sliding window; mistral, qwen2 and qwen3 have one"
        other = set(settings.texts("layer_types", [])) - {FULL}
        require(not other, f"layer_types has {', '.join(sorted(other))}: {advice}")
        if 0 < settings.get("sliding_window", int, 0) < context:
            require(not settings.get("use_sliding_window", bool, True), f"sliding_window is set: {advice}")

    def taken_apart(self, tensors: Mapping[str, Stored], config: DecoderConfig) -> dict[str, Stored]:
        """The tensors under our names. transformers 5 may save a layer's experts as two stacks."""
        if isinstance(config, ExpertsConfig):
            return unstacked(tensors, FOLDER_STACKS, config.num_experts)
        return dict(tensors)

    def write(self, config: DecoderConfig, head: str) -> dict[str, Any]:
        """`head` is the end of transformers' class name."""
        own = own_field_names(type(config))
        keys = {key: value for key, value in vars(config).items() if key in own or key not in NOT_KEYS}
        if isinstance(config, WindowedConfig):
            keys |= _window_keys(config, self.windows)
        if lost := [key for key in self.ignored if keys[key]]:
            cause = f"transformers does not apply {' or '.join(lost)} to {config.model_type}"
            warnings.warn(f"{cause}, so only refzoo will run this folder correctly", stacklevel=2)
        return {
            "architectures": [self.class_prefix + head],
            "model_type": self.model_types[0] if self.model_types else config.model_type,
            "hidden_act": "silu",
            **keys,
            **rope_keys(config.rope, self.rotated_share, config.head_dim),
        }


def _feed_forward_fields(settings: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
    if not issubclass(kind, ExpertsConfig):
        settings.expect(except_own({"num_experts": 0, "num_local_experts": 0}, kind, {}))
        return {"intermediate_size": settings.size("intermediate_size")}
    # transformers 5 saves the count under the second name.
    experts = settings.size("num_experts", settings.size("num_local_experts", kind.num_experts))
    settings.expect({"num_local_experts": experts})
    inner = settings.size("moe_intermediate_size", kind.moe_intermediate_size)
    return {
        "intermediate_size": settings.size("intermediate_size", inner),  # A model with no dense layer needs none.
        "moe_intermediate_size": inner,
        "num_experts": experts,
        "num_experts_per_tok": settings.size("num_experts_per_tok", kind.num_experts_per_tok),
        "router_aux_loss_coef": settings.number("router_aux_loss_coef", kind.router_aux_loss_coef, above=-math.inf),
    }


def _read_window(settings: Settings, rules: WindowRules) -> dict[str, Any]:
    """The fields of a `WindowedConfig`. A null means no window, and an absent key means transformers' default."""
    layers = settings.size("num_hidden_layers")
    kinds = settings.texts("layer_types", [])
    fits = len(kinds) in (0, layers) and set(kinds) <= {FULL, SLIDING}
    require(fits, f"layer_types must say {FULL} or {SLIDING} for each of the {layers} layers")
    if "sliding_window" in settings.nulls:
        return {}
    if not settings.get("use_sliding_window", bool, not rules.has_switch):
        if rules.has_switch:
            return {}
        cause = "use_sliding_window is ignored in this architecture, as in transformers"
        warnings.warn(f"{cause}; to turn the window off, set sliding_window to null", stacklevel=2)
    full = [layer for layer, kind in enumerate(kinds) if kind == FULL]
    require(rules.by_layer or not full, "layer_types must give every layer of this architecture the sliding window")
    if rules.counts_full_layers and not kinds:
        full = list(range(min(layers, settings.get("max_window_layers", int, 28))))
    return {"sliding_window": settings.size("sliding_window", 4096), "full_layers": tuple(full)}


def _window_keys(config: WindowedConfig, rules: WindowRules | None) -> dict[str, Any]:
    has_window = config.sliding_window is not None
    if rules is None:
        require(not has_window, f"transformers applies no window to {config.model_type}; build it as a MistralConfig")
        return {}
    keys: dict[str, Any] = {"sliding_window": config.sliding_window}
    if rules.has_switch:
        keys["use_sliding_window"] = has_window
    if config.full_layers or (has_window and rules.counts_full_layers):
        require(rules.by_layer, f"config.json cannot say that only some layers of {config.model_type} have the window")
        keys["layer_types"] = [SLIDING if config.window(layer) else FULL for layer in range(config.num_hidden_layers)]
    return keys
