"""Inputs, parameters and outputs of single ops, for someone who writes one kernel."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

import gguf
import torch
from torch import Generator, Tensor
from torch.func import functional_call
from torch.nn import functional as F

from refzoo.arguments import require_count
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.containers.versioned_files import VersionedFormat
from refzoo.ops import (
    Attention,
    CausalConvolution,
    DeltaRule,
    LayerNorm,
    RMSNorm,
    Rope,
    RopeConfig,
    Rotate,
    causal_mask,
    dequantize,
)
from refzoo.ops.blocks import PLAIN_TYPES, RARE_FORMATS, block_size, can_dequantize

VECTORS = VersionedFormat("refzoo-op-vectors", 1, "a file of op vectors")
Case = tuple[str, Mapping[str, object], dict[str, Tensor]]  # an op, its parameters and its tensors


ROPE_PARAMETERS = ("num_q_heads", "num_k_heads", "head_dim", "rope_dims", "position", "freq_base", "freq_scale")
ROPES = (
    (4, 4, 64, 64, 0, 1e4, 1.0),
    (16, 8, 128, 128, 37, 1e6, 1.0),
    (6, 2, 80, 32, 5, 1e4, 1.0),
    (2, 3, 96, 96, 1000, 5e5, 0.25),
    (3, 1, 256, 256, 11, 1e4, 1.0),
    (2, 2, 320, 192, 4095, 1e6, 0.5),
)
# Queries, keys, heads, key heads, a head's size, and whether the mask is causal.
ATTENTIONS = (
    (7, 7, 4, 4, 32, True),
    (5, 5, 6, 2, 128, True),
    (1, 33, 8, 2, 64, True),
    (3, 20, 4, 1, 160, True),
    (4, 9, 2, 2, 48, False),
)
# Tokens, key heads, value heads, a key's size, a value's size, and whether a state comes in (or else zeros).
# Kernels mostly take 64 tokens at a time, so the lengths are near 64.
DELTA_RULES = (
    (1, 1, 2, 128, 128, True),
    (7, 4, 4, 16, 16, False),
    (63, 2, 4, 32, 32, True),
    (64, 2, 4, 16, 16, False),
    (65, 2, 6, 12, 20, True),
    (130, 2, 6, 16, 16, True),
)
WEAKEST_DECAY = 0.002  # as −g of one token
STRONGEST_DECAY = 320.0  # Real models reach 316.
# Tokens, channels, taps, and whether earlier inputs come in (or else zeros).
CONVOLUTIONS = (
    (1, 96, 4, True),
    (2, 40, 4, True),  # Part of the old window stays in the next one.
    (9, 40, 4, False),
    (65, 33, 4, True),
    (5, 16, 2, True),
)
NORMS = {"rms_norm": RMSNorm, "layer_norm": LayerNorm}
EPSILON_BY_WIDTH = {100: 1e-5, 1024: 1e-6}


def op_vectors(out: Source, seed: int = 0) -> Path:
    """Writes one safetensors file. Inputs are float32; outputs are computed in float64 and stored as float32."""
    path = user_path(out)
    VECTORS.require_replaceable(path)
    generator = Generator().manual_seed(require_count("seed", seed, least=0) % 2**64)
    listed = []
    tensors = {}
    counts: Counter[str] = Counter()
    # All draw from one generator, so a new op goes last, where it changes no other's values.
    ops = (_rope, _norms, _attention, _blocks, _delta_rule, _causal_convolution)
    for op, parameters, case_tensors in (case for cases_of in ops for case in cases_of(generator)):
        name = f"{op}.{counts[op]}"
        counts[op] += 1
        listed.append({"name": name, "op": op, "parameters": parameters, "tensors": list(case_tensors)})
        for key, values in case_tensors.items():
            tensors[f"{name}.{key}"] = values.float() if values.is_floating_point() else values
    VECTORS.write(path, tensors, {"cases": listed})
    return path


def _random(generator: Generator, *shape: int) -> Tensor:
    """Values that float32 holds exactly, in float64."""
    return torch.randn(shape, generator=generator).double()


def _rope(generator: Generator) -> Iterator[Case]:
    for sizes, neox in product(ROPES, (0, 1)):
        num_q_heads, num_k_heads, head_dim, rope_dims, position, freq_base, freq_scale = sizes
        config = RopeConfig(freq_base, freq_scale, "half" if neox else "adjacent", rope_dims)
        rotation = Rope(config, head_dim)(torch.tensor([[position]]), torch.float64)
        rotate = Rotate(config.pairing)
        q = _random(generator, num_q_heads, head_dim)
        k = _random(generator, num_k_heads, head_dim)
        q_out = rotate(q[None, None], rotation)[0, 0]
        k_out = rotate(k[None, None], rotation)[0, 0]
        parameters = dict(zip(ROPE_PARAMETERS, sizes, strict=True), use_neox=neox)
        yield "rope", parameters, {"q": q, "k": k, "q_out": q_out, "k_out": k_out}


def _norms(generator: Generator) -> Iterator[Case]:
    row_scales = torch.tensor([[1e-3], [1.0], [300.0]])  # The first row is small enough to show the epsilon.
    for op, kind in NORMS.items():
        for width, eps in EPSILON_BY_WIDTH.items():
            x = (_random(generator, len(row_scales), width) * row_scales).float().double()
            norm = kind(width, eps)
            weights = {name: _random(generator, width) for name, _ in norm.named_parameters()}
            yield op, {"eps": eps}, {"x": x, **weights, "out": functional_call(norm, weights, x)}


def _attention(generator: Generator) -> Iterator[Case]:
    for queries, keys, heads, key_heads, head_dim, causal in ATTENTIONS:
        q = _random(generator, queries, heads, head_dim)
        k = _random(generator, keys, key_heads, head_dim)
        v = _random(generator, keys, key_heads, head_dim)
        if causal:
            mask = causal_mask(torch.arange(keys - queries, keys), keys)
        else:
            mask = (torch.arange(keys) < keys - 2).expand(queries, -1)  # The last two keys are padding.
        scale = head_dim**-0.5
        out = Attention(scale, explicit=True)(q[None], k[None], v[None], mask[None])[0]
        yield "attention", {"scale": scale}, {"q": q, "k": k, "v": v, "mask": mask.to(torch.uint8), "out": out}


def _blocks(generator: Generator) -> Iterator[Case]:
    for kind in gguf.GGMLQuantizationType:
        if kind.name in PLAIN_TYPES or kind.name in RARE_FORMATS or not can_dequantize(kind.name):
            continue
        _, block_bytes = block_size(kind.name)
        drawn = torch.randint(256, (256, block_bytes), generator=generator, dtype=torch.uint8)
        is_tame = dequantize(drawn, kind.name).abs().amax(1) < 1e4  # A random scale can be NaN or huge.
        blocks = drawn[is_tame][:8]
        parameters = {"type": kind.name, "ggml_type": kind.value}
        yield "dequantize", parameters, {"blocks": blocks, "out": dequantize(blocks, kind.name)}


def _delta_rule(generator: Generator) -> Iterator[Case]:
    for tokens, key_heads, heads, key_dim, value_dim, has_state in DELTA_RULES:
        state_shape = (heads, key_dim, value_dim)
        drawn = {
            "q": F.normalize(_random(generator, tokens, key_heads, key_dim), dim=-1),
            "k": F.normalize(_random(generator, tokens, key_heads, key_dim), dim=-1),
            "v": _random(generator, tokens, heads, value_dim),
            "g": _decays(generator, tokens, heads),
            "beta": _random(generator, tokens, heads).sigmoid(),
            "state": _random(generator, *state_shape) if has_state else torch.zeros(state_shape),
        }
        inputs = {name: values.float().double() for name, values in drawn.items()}
        scale = key_dim**-0.5
        out, state_out = DeltaRule(scale, chunk=1)(*(values[None] for values in inputs.values()))
        yield "delta_rule", {"scale": scale}, inputs | {"out": out[0].contiguous(), "state_out": state_out[0]}


def _decays(generator: Generator, tokens: int, heads: int) -> Tensor:
    """The first head remembers for hundreds of tokens, and the last forgets at once."""
    rates = torch.linspace(math.log(WEAKEST_DECAY), math.log(STRONGEST_DECAY), heads, dtype=torch.float64).exp()
    return -rates * F.softplus(_random(generator, tokens, heads))


def _causal_convolution(generator: Generator) -> Iterator[Case]:
    for tokens, channels, taps, has_window in CONVOLUTIONS:
        x = _random(generator, tokens, channels)
        weight = _random(generator, channels, taps)
        window = _random(generator, taps - 1, channels) if has_window else x.new_zeros(taps - 1, channels)
        convolution = CausalConvolution(channels, taps)
        out = functional_call(convolution, {"weight": weight[:, None]}, (x[None], window[None]))[0]
        window_out = convolution.next_window(x[None], window[None])[0]
        tensors = {"x": x, "weight": weight, "window": window, "out": out, "window_out": window_out}
        yield "causal_convolution", {"taps": taps}, tensors
