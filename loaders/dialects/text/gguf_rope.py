"""RoPE's settings in a GGUF."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from refzoo.loaders.containers.gguf_reader import LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.sources import Gguf
from refzoo.ops import Llama3Scaling, LongRope, RopeConfig, Yarn
from refzoo.ops.errors import RefzooError, require


def read_rope(file: Gguf, keys: Settings, plain: RopeConfig, head_dim: int, context: int) -> RopeConfig:
    """`plain` with the file's scaling."""
    scaling = keys.under("rope.scaling.")
    kind = scaling.get("type", str, "linear")
    factor = scaling.number("factor", keys.number("rope.scale_linear", 1.0), above=-1e-9) or 1.0
    original = scaling.get("original_context_length", int, 0) or context
    require(original > 0, f"{scaling.prefix}original_context_length must be positive")
    rope = plain
    if kind == "linear":
        rope = replace(plain, scale=1 / factor)
    elif kind == "yarn":
        rope = replace(plain, yarn=_read_yarn(file, scaling, factor, original))
    elif kind == "longrope":
        # llama.cpp applies `factor` as a linear scaling on top of the lists.
        rope = replace(plain, scale=1 / factor, longrope=_read_longrope(file, scaling, plain, head_dim, original))
    elif kind != "none":
        raise RefzooError(f"{scaling.prefix}type = {kind} is not supported; none, linear, longrope and yarn are")
    foreign = file.stored.keys() & ({ROPE_FACTORS} if rope.longrope else {SHORT_FACTORS, LONG_FACTORS})
    require(not foreign, f"{', '.join(sorted(foreign))} does not go with {scaling.prefix}type = {kind}")
    if not rope.yarn and not rope.longrope:
        scaling.expect({"attn_factor": 1})
        scaling.pass_over(("yarn_",))
    scaling.expect({"yarn_log_multiplier": 0})
    scaling.refuse_unread(harmless=("finetuned",))
    return _with_factors(file, rope, head_dim)


def _read_yarn(file: Gguf, scaling: Settings, factor: float, original: int) -> Yarn:
    fast, slow = scaling.number("yarn_beta_fast", 32.0), scaling.number("yarn_beta_slow", 1.0)
    yarn = Yarn(factor, original, fast, slow, scaling.get("yarn_truncate", bool, True))
    # The converter fills `yarn_attn_factor` from either of two keys with different meanings, so no reader can apply it.
    unchanged = {"yarn_attn_factor": [yarn.magnitude], "yarn_ext_factor": [1.0, -1.0]}
    for key, values in unchanged.items():
        value = scaling.number(key, values[0], above=-math.inf)
        if not any(math.isclose(value, usual, rel_tol=1e-6) for usual in values):
            warnings.warn(f"{file}: {scaling.prefix}{key} = {value:g} is ignored, as in llama.cpp", stacklevel=2)
    if has_own_ramp(yarn) and "refzoo.format_version" not in file.metadata:
        given = f"{scaling.prefix}yarn_beta_fast, yarn_beta_slow and yarn_truncate"
        warnings.warn(f"{file}: refzoo applies {given} as transformers does; llama.cpp ignores them", stacklevel=2)
    gain = scaling.number("attn_factor", 1.0)
    return yarn if gain == 1 else replace(yarn, attention_factor=yarn.magnitude * gain)


def _read_longrope(file: Gguf, scaling: Settings, plain: RopeConfig, head_dim: int, original: int) -> LongRope:
    dropped = "llama.cpp's converter drops a Llama's LongRoPE factors; load the folder, or convert it with refzoo"
    for name in (SHORT_FACTORS, LONG_FACTORS):
        require(name in file.stored, f"{scaling.prefix}type is longrope, but {name} is missing: {dropped}")
    short, long = (_read_factors(file, name, plain, head_dim).tolist() for name in (SHORT_FACTORS, LONG_FACTORS))
    return LongRope(tuple(short), tuple(long), original, scaling.number("attn_factor", 1.0))


def has_own_ramp(yarn: Yarn) -> bool:
    """Whether YaRN's ramp between high and low frequencies differs from llama.cpp's fixed one."""
    return (yarn.beta_fast, yarn.beta_slow, yarn.truncate) != (32, 1, True)


def _with_factors(file: Gguf, rope: RopeConfig, head_dim: int) -> RopeConfig:
    if ROPE_FACTORS not in file.stored:
        return rope
    factors = _read_factors(file, ROPE_FACTORS, rope, head_dim)
    noted = file.settings("refzoo.rope.llama3.")
    if noted.values:  # Our own files keep the scaling that the factors came from.
        low, high = noted.number("low"), noted.number("high")
        named = replace(rope, llama3=Llama3Scaling(noted.number("factor"), noted.size("original_context"), low, high))
        if torch.allclose(rope_factors(named, head_dim), factors, rtol=1e-6, atol=0):
            return named
    return replace(rope, factors=tuple(factors.tolist()))


def _read_factors(file: Gguf, name: str, rope: RopeConfig, head_dim: int) -> Tensor:
    stored = file.stored[name]
    pairs = (rope.width or head_dim) // 2
    require(stored.shape == (pairs,), f"{name} has the shape {list(stored.shape)}, not [{pairs}]")
    factors = stored.read().float()
    require((factors.isfinite() & (factors > 0)).all(), f"{name} must be positive and finite")
    return factors


def rope_tensors(rope: RopeConfig, head_dim: int) -> dict[str, Tensor]:
    if rope.longrope:
        lists = {LONG_FACTORS: rope.longrope.long_factors, SHORT_FACTORS: rope.longrope.short_factors}
        return {name: torch.tensor(factors, dtype=torch.float32) for name, factors in lists.items()}
    return {ROPE_FACTORS: rope_factors(rope, head_dim)} if rope.llama3 or rope.factors else {}


def rope_factors(rope: RopeConfig, head_dim: int) -> Tensor:
    """The divisor of each frequency, which is all that a GGUF keeps of Llama 3's scaling."""
    plain = RopeConfig(base=rope.base, width=rope.width)
    scaled = replace(plain, factors=rope.factors, llama3=rope.llama3)
    return (plain.frequencies(head_dim, torch.float64) / scaled.frequencies(head_dim, torch.float64)).float()


def rope_keys(rope: RopeConfig, head_dim: int) -> dict[str, Any]:
    require(rope.pairing == "half", "a GGUF cannot record RoPE on adjacent pairs for this architecture")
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
        }
    if longrope := rope.longrope:
        require(not (rope.yarn or rope.llama3 or rope.factors), "a GGUF cannot record LongRoPE with another scaling")
        scaling |= {
            "type": "longrope",
            "original_context_length": longrope.original_context,
            "attn_factor": float(longrope.magnitude),
        }
    keys = {"rope.freq_base": float(rope.base), "rope.dimension_count": rope.width or head_dim}
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}
