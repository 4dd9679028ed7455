"""RoPE's settings in config.json."""

import math
import warnings
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from refzoo.loaders.containers.settings import Settings
from refzoo.ops import Llama3Scaling, LongRope, RopeConfig, Yarn
from refzoo.ops.errors import require

PARTIAL_ROTATION = "refzoo applies partial_rotary_factor, which transformers ignores in this architecture"
SUPPORTED = "default, linear, llama3, longrope and yarn"
DEFAULT_BASE = 10_000.0
# The M-RoPE keys change nothing for text, and the last three matter only to YaRN.
HARMLESS = ("finetuned", "mrope_section", "mrope_interleaved", "beta_fast", "beta_slow", "truncate")


def read_rope(settings: Settings, default_share: float | None, head_dim: int, context: int) -> RopeConfig:
    # As in transformers, the older `rope_scaling` wins, and top-level keys fill its gaps.
    rope = settings.section("rope_scaling" if settings.raw("rope_scaling", {}) else "rope_parameters")
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    base = DEFAULT_BASE
    for place in (settings.section("rope_parameters"), settings, rope):
        base = place.number("rope_theta", base)
    if base != DEFAULT_BASE and "rope_theta" not in rope and "rope_theta" not in settings:
        cause = "refzoo uses the rope_theta in rope_parameters, but transformers drops rope_parameters"
        warnings.warn(f"{cause} beside rope_scaling; repeat rope_theta in rope_scaling", stacklevel=2)
    share = rope.number("partial_rotary_factor", settings.number("partial_rotary_factor", default_share or 1.0))
    width = int(head_dim * share + 1e-9)
    require(width > 0, "partial_rotary_factor leaves no channel to rotate")
    if width != head_dim and default_share is None:
        warnings.warn(PARTIAL_ROTATION, stacklevel=2)
    key = "original_max_position_embeddings"
    original = settings.size(key, rope.size(key, context))
    config = RopeConfig(base=base, width=None if width == head_dim else width)
    if kind == "linear":
        config = replace(config, scale=1 / rope.number("factor"))
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        config = replace(config, llama3=Llama3Scaling(rope.number("factor"), original, low, high))
    elif kind == "yarn":
        config = replace(config, yarn=_read_yarn(rope, original, context))
    elif kind in ("longrope", "su"):  # Early Phi-3 configs have the second name.
        config = replace(config, longrope=_read_longrope(rope, original, context, width // 2))
    else:
        require(kind == "default", f"{rope.prefix}rope_type = {kind} is not supported; {SUPPORTED} are")
        rope.expect({"factor": 1})
    rope.refuse_unread(HARMLESS)
    return config


def _read_yarn(rope: Settings, original: int, context: int) -> Yarn:
    factor = rope.number("factor", context / original)
    above = rope.number("mscale", 0.0, above=-1)
    below = rope.number("mscale_all_dim", 0.0, above=-1)
    magnitude = None
    if "attention_factor" in rope:
        magnitude = rope.number("attention_factor")
    elif above and below and factor > 1:
        magnitude = (0.1 * above * math.log(factor) + 1) / (0.1 * below * math.log(factor) + 1)
    for key in ("attn_factor", "extrapolation_factor"):  # Only vLLM reads these.
        value = rope.number(key, 1.0, above=-math.inf)
        if value != 1:
            warnings.warn(f"{rope.prefix}{key} = {value:g} is ignored, as in transformers", stacklevel=2)
    fast, slow = rope.number("beta_fast", 32.0), rope.number("beta_slow", 1.0)
    return Yarn(factor, original, fast, slow, rope.get("truncate", bool, True), magnitude)


def _read_longrope(rope: Settings, original: int, context: int, pairs: int) -> LongRope:
    short, long = (rope.numbers(key, pairs) for key in ("short_factor", "long_factor"))
    require(original > 1, f"{rope.prefix}original_max_position_embeddings must be above 1")
    stretch = max(rope.number("factor", context / original), 1.0)
    usual = math.sqrt(1 + math.log(stretch) / math.log(original))
    return LongRope(short, long, original, rope.number("attention_factor", usual))


def rope_keys(rope: RopeConfig, default_share: float | None, head_dim: int) -> dict[str, Any]:
    parameters = _parameters(_name_factors(rope, head_dim))
    share = (rope.width or head_dim) / head_dim
    if share != 1 or default_share is not None:
        parameters["partial_rotary_factor"] = share
    if share != 1 and default_share is None:
        warnings.warn(PARTIAL_ROTATION, stacklevel=2)
    # transformers 4 knows only `rope_theta` and `rope_scaling`, and would silently take its own defaults.
    keys = {"rope_parameters": parameters, "rope_theta": rope.base}
    if parameters["rope_type"] != "default":
        keys["rope_scaling"] = parameters
    return keys


def _parameters(rope: RopeConfig) -> dict[str, Any]:
    scalings = [rope.scale != 1, rope.llama3 is not None, rope.yarn is not None, rope.longrope is not None]
    expressible = rope.pairing == "half" and not rope.factors and scalings.count(True) <= 1
    require(expressible, f"config.json cannot express {rope}; save a GGUF")
    keys: dict[str, Any] = {"rope_type": "default", "rope_theta": rope.base}
    if rope.scale != 1:
        keys |= {"rope_type": "linear", "factor": 1 / rope.scale}
    if scaling := rope.llama3 or rope.yarn:
        keys |= {"factor": scaling.factor, "original_max_position_embeddings": scaling.original_context}
    if rope.llama3:
        keys |= {"rope_type": "llama3", "low_freq_factor": rope.llama3.low, "high_freq_factor": rope.llama3.high}
    if longrope := rope.longrope:
        keys |= {
            "rope_type": "longrope",
            "short_factor": longrope.short_factors,
            "long_factor": longrope.long_factors,
            "original_max_position_embeddings": longrope.original_context,
            "attention_factor": longrope.magnitude,
        }
    if yarn := rope.yarn:
        keys |= {
            "rope_type": "yarn",
            "beta_fast": yarn.beta_fast,
            "beta_slow": yarn.beta_slow,
            "truncate": yarn.truncate,
        }
        if yarn.attention_factor:
            keys["attention_factor"] = yarn.attention_factor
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
