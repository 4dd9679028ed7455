"""A text backbone's config as transformers' config.json has it."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from refzoo.models import DecoderConfig
from refzoo.models.decoder import ExpertsConfig, WindowedConfig
from refzoo.ops.errors import require

from ..containers.settings import Settings
from ..containers.stored import Stored
from .expert_tensors import FOLDER_STACKS, unstacked
from .folder_rope import RopeRules, read_rope, rope_keys
from .folder_windows import WindowRules, read_window, refuse_window, window_keys
from .own_fields import read_own_fields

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
    "query_pre_attn_scalar": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "logit_scale": 1,
    "clip_qkv": None,
    "no_rope_layers": [],
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "routed_scaling_factor": 1,
    "n_group": 1,
    "n_shared_experts": 0,
}


@dataclass(frozen=True, kw_only=True)
class FolderKeys:
    """What transformers does for one family. The keys have the names of the config's fields."""

    class_prefix: str  # what stands before "ForCausalLM"
    backbone_class: str = "Model"  # what follows it where there is no head
    model_types: tuple[str, ...] = ()  # on the hub, the one to write first; by default the config's own
    rope: RopeRules = RopeRules()
    backbone_prefixes: tuple[str, ...] = ("model.", "")  # what may stand before the backbone's tensor names
    skipped: Mapping[str, str] = field(default_factory=dict)  # the prefixes of parts that refzoo does not run
    head_dim: int | None = None  # where the key is absent; None means the width over the heads
    windows: WindowRules | None = None  # None where transformers applies no window
    has_classifier: bool = True
    ignored: tuple[str, ...] = ()  # These flags of our config have no effect in transformers.
    kept_wide: tuple[str, ...] = ()  # the ends of the names that a 16-bit folder holds in float32, as the published do

    def read(self, settings: Settings, kind: type[DecoderConfig]) -> DecoderConfig:
        return kind(
            **self.shared_fields(settings, kind),
            **self.window_fields(settings),
            **_feed_forward_fields(settings, kind),
            **self.own_fields(settings, kind),
        )

    def shared_fields(self, settings: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        self.refuse_other_heads(settings)
        settings.expect(NEUTRAL)
        sizes = {key: settings.size(key) for key in SIZES}
        heads = sizes["num_attention_heads"]
        head_dim = settings.size("head_dim", self.head_dim or sizes["hidden_size"] // heads)
        context = settings.size("max_position_embeddings", kind.max_position_embeddings)
        dropout = settings.number("attention_dropout", 0.0, above=-math.inf)
        require(0 <= dropout < 1, f"attention_dropout must be from 0 to below 1, not {dropout}")
        return {
            **sizes,
            "num_key_value_heads": settings.size("num_key_value_heads", heads),
            "head_dim": head_dim,
            "max_position_embeddings": context,
            "rms_norm_eps": settings.number("rms_norm_eps", 1e-6),
            "rope": read_rope(settings, self.rope, head_dim, context),
            "attention_bias": settings.get("attention_bias", bool, False),
            "attention_dropout": dropout,
            "mlp_bias": settings.get("mlp_bias", bool, False),
            "tie_word_embeddings": settings.get("tie_word_embeddings", bool, False),
        }

    def own_fields(self, settings: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        return read_own_fields(kind, settings, {})

    def skipped_part(self, name: str) -> str | None:
        return next((part for prefix, part in self.skipped.items() if name.startswith(prefix)), None)

    def refuse_other_heads(self, settings: Settings) -> None:
        for name in settings.texts("architectures", []):
            labels_tokens = name.endswith(("ForTokenClassification", "ForQuestionAnswering"))
            require(not labels_tokens, f"{name} labels each token, and refzoo's classifier labels a whole text")

    def window_fields(self, settings: Settings) -> dict[str, Any]:
        if self.windows is None:
            refuse_window(settings)
            return {}
        return read_window(settings, self.windows, settings.size("num_hidden_layers"))

    def taken_apart(self, tensors: Mapping[str, Stored], config: DecoderConfig) -> dict[str, Stored]:
        """The tensors under our names. transformers 5 may save a layer's experts as two stacks."""
        if isinstance(config, ExpertsConfig):
            return unstacked(tensors, FOLDER_STACKS, config.num_experts)
        return dict(tensors)

    def write(self, config: DecoderConfig, head: str) -> dict[str, Any]:
        """`head` is the end of transformers' class name."""
        keys = {key: value for key, value in vars(config).items() if key not in NOT_KEYS}
        if isinstance(config, WindowedConfig):
            keys |= window_keys(config, self.windows)
        if lost := [key for key in self.ignored if keys[key]]:
            cause = f"transformers does not apply {' or '.join(lost)} to {config.model_type}"
            warnings.warn(f"{cause}, so only refzoo will run this folder correctly", stacklevel=2)
        return {
            "architectures": [self.class_prefix + head],
            "model_type": self.model_types[0] if self.model_types else config.model_type,
            "hidden_act": "silu",
            **keys,
            **rope_keys(config.rope, self.rope, config.head_dim),
        }


def _feed_forward_fields(settings: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
    if not issubclass(kind, ExpertsConfig):
        settings.expect({"num_experts": 0, "num_local_experts": 0})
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
